"""The test's side of lightning_script.py. It does not import Lightning."""

import csv

import pytest

from adapters import REPLICAS, assert_same_weights, through_kills


def train(**keywords):
    import lightning_script

    lightning_script.train(**keywords)


def stock(cluster, function=train, **keywords):
    return cluster.start(function, stock=True, **keywords).wait()[0]


def near(value, tolerance):
    """pytest.approx for numbers at any depth."""
    if isinstance(value, dict):
        return {key: near(each, tolerance) for key, each in value.items()}
    if isinstance(value, list):
        return [near(each, tolerance) for each in value]
    return pytest.approx(value, rel=tolerance) if isinstance(value, float) else value


def table(folder):
    """The rows of the only metrics.csv."""
    (path,) = folder.glob("lightning_logs/*/metrics.csv")
    with open(path) as file:
        rows = list(csv.DictReader(file))
    assert rows
    return [{name: float(text) for name, text in row.items() if text} for row in rows]


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def assert_same_view(lives, ended, reference, tolerance=1e-6):
    """Each replica has seen the batches, counters, rates and metrics that stock Lightning has."""
    batches = {tuple(each["place"]): each for each in reference.events("batch")}
    seen = [each for life in lives for each in life.events("batch")]
    assert {tuple(each["place"]) for each in seen} == batches.keys()
    for each in seen:
        assert each == near(batches[tuple(each["place"])], tolerance)
    validations = {each["step"]: each for each in reference.events("validated")}
    seen = [each for life in lives for each in life.events("validated")]
    assert {each["step"] for each in seen} == validations.keys()
    for each in seen:
        assert each == near(validations[each["step"]], tolerance)
    for life in ended:
        assert life.events("end") == ended[0].events("end")
        assert life.events("end") == near(reference.events("end"), tolerance)
    assert sum(life.events("zero")[0]["zero"] for life in ended) == 1


def assert_same_outputs(folder, tolerance=1e-6, weights=1e-9):
    """The weights, every row of the log, and the names of all files."""
    assert table(folder / "job") == near(table(folder / "stock"), tolerance)
    assert files(folder / "job") == files(folder / "stock")
    difference = assert_same_weights(folder, range(REPLICAS), "stock", weights)
    print(f"the weights differ from stock Lightning's by at most {difference:.1e}")


def assert_as_stock(cluster, kills, **keywords):
    """Returns the stock process, and the replicas that came to the end."""
    reference = stock(cluster, **keywords)
    if kills:
        lives, ended = through_kills(cluster, train, kills, **keywords)
    else:
        lives = ended = [ranks[0] for ranks in cluster.run(train, REPLICAS, **keywords)]
    assert_same_view(lives, ended, reference)
    assert_same_outputs(cluster.scratch)
    return reference, ended
