"""Usage: check_install.py VENV [--self-contained]

Trains through a kill with the package and the command that are installed in VENV. With
--self-contained, they may load only what every Linux machine has from outside it.
"""

import contextlib
import re
import subprocess
import sys
from pathlib import Path

import regression
from harness import Job, Lighthouse
from trainer import loaded_libraries

EVERYWHERE = re.compile(r"(ld-linux.*|lib(c|dl|gcc_s|m|pthread|resolv|rt|util))\.so")


def check(venv, self_contained):
    python, command = venv / "bin/python", venv / "bin/lightship"
    with (
        contextlib.redirect_stdout(None),  # A failure quotes the output that matters.
        contextlib.closing(Lighthouse(binary=command)) as lighthouse,
        contextlib.closing(Job(lighthouse.address)) as job,
    ):
        ends = regression.train_through_a_kill(
            lambda *arguments, **options: job.run(
                [python, regression.__file__, *arguments], env={"PYTHONPATH": ""}, **options
            )
        )
        loaded = {Path(path) for path in ends[0]["loaded"] + loaded_libraries(lighthouse.pid)}
    (module,) = (path for path in loaded if path.name.startswith("_native."))
    assert module.is_relative_to(venv), module
    for name in ("py.typed", "_native.pyi"):
        assert module.with_name(name).exists(), name
    if self_contained:
        strays = {path for path in loaded - interpreters_own(python) if is_stray(path, venv)}
        assert not strays, f"loaded from outside the wheel: {sorted(map(str, strays))}"
        (licences,) = module.parents[1].glob("lightship-*.dist-info/licenses/bundled")
        for name in ("gloo", "libgrpc", "libmicrohttpd", "libstdcxx", "nanobind", "openssl"):
            assert any((licences / name).iterdir()), name
    print(f"{module.name} trained through a kill")


def interpreters_own(python):
    """What the standard library and NumPy load without Lightship."""
    program = "import base64, ctypes, logging, numpy.random, select, trainer\n"
    program += "print(*trainer.loaded_libraries(), sep='\\n')"
    listed = subprocess.check_output([python, "-c", program], cwd=Path(__file__).parent, text=True)
    return set(map(Path, listed.splitlines()))


def is_stray(path, venv):
    return not (
        path.is_relative_to(venv) or EVERYWHERE.match(path.name) or "lib-dynload" in path.parts
    )


if __name__ == "__main__":
    check(Path(sys.argv[1]).resolve(), "--self-contained" in sys.argv)
