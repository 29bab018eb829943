import os
from pathlib import Path

import pytest

from deployment import Deployment
from tree import ROOT, Tree


@pytest.fixture(scope="session")
def today():
    """This checkout, unless COMPAT_SOURCE names another. COMPAT_BUILD names its build folder."""
    source = Path(os.environ.get("COMPAT_SOURCE", ROOT))
    return Tree(source, Path(os.environ.get("COMPAT_BUILD", source / "build")))


@pytest.fixture
def deployment(tmp_path):
    with Deployment(tmp_path) as deployment:
        yield deployment
