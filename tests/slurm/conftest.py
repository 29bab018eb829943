import pytest

from cluster import FREEZER, Cluster
from job import Job


@pytest.fixture
def cluster(request, tmp_path):
    """Four nodes. A test may name Slurm's process tracking as an indirect parameter."""
    tracking = getattr(request, "param", "cgroup" if FREEZER.is_dir() else "linuxproc")
    if tracking == "cgroup" and not FREEZER.is_dir():
        pytest.skip(f"proctrack/cgroup is set up only where there is {FREEZER}")
    with Cluster(tmp_path / "cluster", 4, tracking) as cluster:
        cluster.start()
        yield cluster


@pytest.fixture
def submit(cluster, tmp_path):
    directory = tmp_path / "Zoë's runs [1]"
    yield lambda *flags, **options: Job(cluster, directory, *flags, **options)
    # pytest shows this if the test has failed.
    for log in [cluster.folder / "head.log", *sorted(directory.glob("slurm-*"))]:
        print(f"--- {log}", *log.read_text().splitlines()[-40:], sep="\n")
