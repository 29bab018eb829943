"""Runs a Python program, and all that it starts, with lightship.torchft under the name torchft."""

import os
import sys
from pathlib import Path

from lightship.torchft.coordination import CONSENT

_USAGE = """\
usage: python -m lightship.torchft [--insecure] (SCRIPT | -m MODULE | -c CODE) [ARGUMENT ...]

Runs a program that was written for torchft on Lightship. In it, and in the processes that it
starts, `import torchft` gives lightship.torchft, and `torchft_lighthouse` is Lightship's.

  --insecure   let a lighthouse that the program starts serve other machines without credentials\
"""


def _prepend(variable: str, folder: Path) -> None:
    entries = (os.fspath(folder), os.environ.get(variable, ""))
    os.environ[variable] = os.pathsep.join(filter(None, entries))


def _interpreter_flags() -> list[str]:
    """Those that came before `-m lightship.torchft`, such as -u. The -m may be joined to others."""
    *flags, last = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    joined = flags.pop() if last == __package__ else last.removesuffix(str(__package__))
    return flags if joined == "-m" else [*flags, joined.removesuffix("m")]


def main(arguments: list[str]) -> int:
    if arguments[:1] in (["-h"], ["--help"]):
        print(_USAGE)
        return 0
    if arguments[:1] == ["--insecure"]:
        os.environ[CONSENT] = "1"
        arguments = arguments[1:]
    if not arguments or (arguments[0].startswith("-") and arguments[0][:2] not in ("-m", "-c")):
        print(_USAGE, file=sys.stderr)
        return 2
    if sys.flags.ignore_environment:
        print("the name torchft is passed on by PYTHONPATH; leave out -E and -I", file=sys.stderr)
        return 2
    startup = Path(__file__).resolve().with_name("_startup")
    _prepend("PYTHONPATH", startup)
    _prepend("PATH", startup)
    os.environ["TORCHFT_PYTHON"] = sys.executable
    # The program takes over this process, so its signals and its exit code need no passing on.
    return os.execv(sys.executable, [sys.executable, *_interpreter_flags(), *arguments])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
