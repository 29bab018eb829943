"""The commands that the README gives for Kubernetes."""

import re

from kubectl import ROOT


def commands():
    section = re.search(
        r"^## On Kubernetes\n(.*?)^## ", (ROOT / "README.md").read_text(), re.M | re.S
    )
    assert section, "the README has no section 'On Kubernetes'"
    (block,) = re.findall(r"^```sh\n(.*?)^```", section[1], re.M | re.S)
    return block
