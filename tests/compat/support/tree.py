"""A built checkout of Lightship: today's, or a release's."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from harness import PATIENCE, environment

COMPAT = Path(__file__).resolve().parents[1]
ROOT = COMPAT.parents[1]


def output_of(*command, **options):
    """Runs a command that must succeed, and returns its standard output."""
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)
    assert done.returncode == 0, f"{command[0]} failed:\n{done.stdout}{done.stderr}"
    return done.stdout


@dataclass(frozen=True)
class Tree:
    source: Path
    build: Path

    @property
    def binary(self):
        return self.build / "bin/lightship"

    @property
    def library(self):
        return self.build / "lib/liblightship.so"

    @property
    def includes(self):
        return [self.source / "client/include", self.source / "lib/collective/include"]

    def environment(self, **options):
        """For a process that imports this tree's package, with `options` as variables."""
        direct = {k: v for k, v in environment(**options).items() if "_proxy" not in k.lower()}
        return direct | {"PYTHONPATH": str(self.source / "client/python")}

    def program(self, name, folder):
        """The command that runs a frozen program on this tree. C++ is compiled into `folder`."""
        source = COMPAT / "programs" / name
        if source.suffix == ".py":
            return [sys.executable, source]
        binary = folder / f"{source.stem}-{hash(self):x}"
        if not binary.exists():
            compiler = os.environ.get("CXX", "c++")
            cache = ["ccache"] if shutil.which("ccache") else []
            includes = [f"-I{include}" for include in self.includes]
            output_of(*cache, compiler, "-std=c++20", *includes, "-c", source, "-o", f"{binary}.o")
            abseil = output_of("pkg-config", "--libs", "absl_statusor", "absl_time").split()
            path = f"-Wl,-rpath,{self.library.parent}"
            output_of(compiler, f"{binary}.o", self.library, *abseil, path, "-o", binary)
        return [binary]
