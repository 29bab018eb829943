"""The test's side of lightning_script.py. It does not import Lightning."""

import csv

import pytest

from adapters import REPLICAS, assert_same_weights, through_kills


def script(name="train", **keywords):
    """In a trainer's process: calls a function of lightning_script.py."""
    import lightning_script

    getattr(lightning_script, name)(**keywords)


def stock(cluster, **keywords):
    return cluster.start(script, stock=True, **keywords).wait()[0]


def job(cluster, replicas=REPLICAS, **keywords):
    return [ranks[0] for ranks in cluster.run(script, replicas, **keywords)]


def near(value, tolerance):
    """pytest.approx for numbers at any depth."""
    if isinstance(value, dict):
        return {key: near(each, tolerance) for key, each in value.items()}
    if isinstance(value, list):
        return [near(each, tolerance) for each in value]
    return pytest.approx(value, rel=tolerance) if isinstance(value, float) else value


def assert_near(ours, theirs, tolerance=1e-6):
    assert ours == near(theirs, tolerance), f"{ours}\nis not\n{theirs}"


def table(folder):
    """The rows of the only metrics.csv."""
    (path,) = folder.glob("lightning_logs/*/metrics.csv")
    with open(path) as file:
        rows = list(csv.DictReader(file))
    assert rows
    return [{name: float(text) for name, text in row.items() if text} for row in rows]


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def assert_same_view(lives, ended, reference):
    """Each replica has seen the batches, counters, rates and metrics that stock Lightning has."""
    batches = {tuple(each["place"]): each for each in reference.events("batch")}
    seen = [each for life in lives for each in life.events("batch")]
    assert {tuple(each["place"]) for each in seen} == batches.keys()
    for each in seen:
        assert_near(each, batches[tuple(each["place"])])
    validations = {each["step"]: each for each in reference.events("validated")}
    seen = [each for life in lives for each in life.events("validated")]
    assert {each["step"] for each in seen} == validations.keys()
    for each in seen:
        assert_near(each, validations[each["step"]])
    for life in ended:
        assert life.events("end") == ended[0].events("end")
        assert_near(life.events("end"), reference.events("end"))
    assert sum(life.events("zero")[0]["zero"] for life in ended) == 1


def assert_same_outputs(folder):
    """The weights, every row of the log, and the names of all files."""
    assert_near(table(folder / "job"), table(folder / "stock"))
    assert files(folder / "job") == files(folder / "stock")
    difference = assert_same_weights(folder, range(REPLICAS), "stock")
    print(f"the weights differ from stock Lightning's by at most {difference:.1e}")


def assert_as_stock(cluster, kills, **keywords):
    """Returns the stock process, and the replicas that came to the end."""
    reference = stock(cluster, **keywords)
    if kills:
        lives, ended = through_kills(cluster, script, kills, **keywords)
    else:
        lives = ended = job(cluster, **keywords)
    assert_same_view(lives, ended, reference)
    assert_same_outputs(cluster.scratch)
    return reference, ended
