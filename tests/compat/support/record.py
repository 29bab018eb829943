"""Usage: record.py SOURCE COMMIT

Writes released/ from a built tree, unless that tree breaks what is there. scripts/record-release
runs it.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import surface
from deployment import Deployment
from surface import RELEASED
from tree import Tree, output_of


def record(tree, commit):
    facts, broken = {}, []
    for name, read in surface.READERS.items():
        with tempfile.TemporaryDirectory() as folder, Deployment(Path(folder)) as deployment:
            facts[name] = set(read(tree, deployment))
        if (RELEASED / f"{name}.txt").exists():
            broken += surface.breaks(surface.released(name), facts[name])
    if (RELEASED / "proto").exists():
        broken += surface.proto_breaks(tree)
    if broken:
        sys.exit(
            "\n".join([f"{commit} breaks the last release, so nothing was recorded:", *broken])
        )

    shutil.rmtree(RELEASED, ignore_errors=True)
    output_of(surface.buf(), "export", tree.source / "proto", "--output", RELEASED / "proto")
    for name, lines in facts.items():
        (RELEASED / f"{name}.txt").write_text("".join(f"{line}\n" for line in sorted(lines)))
    (RELEASED / "commit").write_text(f"{commit}\n")


if __name__ == "__main__":
    source = Path(sys.argv[1]).resolve()
    record(Tree(source, source / "build"), sys.argv[2])
