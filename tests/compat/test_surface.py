"""Today's build offers all that the release did, as released/ records it."""

import pytest

import surface


def fail_on(breaks):
    if breaks:
        heading = "This breaks the release; see docs/compatibility.md."
        pytest.fail("\n".join([heading, *breaks]), pytrace=False)


@pytest.mark.parametrize("name", surface.READERS)
def test_the_released_facts_hold(today, deployment, name):
    facts = set(surface.READERS[name](today, deployment))
    fail_on(surface.breaks(surface.released(name), facts))


def test_the_protos_are_compatible(today):
    fail_on(surface.proto_breaks(today))
