import pytest

from watching import Site


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path)
    yield site
    site.close()


@pytest.fixture
def lighthouse(site):
    return site.lighthouse()
