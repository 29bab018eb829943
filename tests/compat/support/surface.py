"""What users can reach in a tree, as lines of the form "SUBJECT: FACT".

Facts are chosen so that a compatible change only adds lines. The exception is "SUBJECT: requires
NAME", for an argument or a flag with no default: such a line may go, and a released subject must
not gain one.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import cpp_surface
import server_surface
from harness import PATIENCE
from tree import COMPAT, ROOT, output_of

RELEASED = COMPAT / "released"
SUPPORT = Path(__file__).parent
# The folders whose files may never change once they are released.
FROZEN = [
    "tests/compat/fixtures",
    "tests/compat/programs",
    "tests/protocol/fixtures",
    "tests/python/torch/data",
]


def _cpp(tree, deployment):
    symbols = output_of("nm", "--dynamic", "--defined-only", "--just-symbols", tree.library)
    return cpp_surface.read(tree.includes, set(symbols.split()), deployment.folder)


def _python(tree, _deployment):
    packages = tree.source / "client/python/lightship"
    modules = sorted(f"lightship.{each.parent.name}" for each in packages.glob("*/__init__.py"))
    command = [sys.executable, SUPPORT / "python_surface.py", "lightship", *modules]
    return output_of(*command, env=tree.environment()).splitlines()


def _commands(tree, deployment, words=()):
    command = " ".join(["lightship", *words])
    text = output_of(tree.binary, *words, "--help", env=tree.environment())
    yield f"{command}: is a command"
    for names, details in re.findall(r"^  (-\S+)((?: \S+)*)", text, re.M):
        for flag in names.split(","):
            yield f"{command} {flag}: takes {'a' if details else 'no'} value"
            if default := re.match(r" \w+=(\S+)", details):
                yield f"{command} {flag}: defaults to {default[1]}"
            if variable := re.search(r"\(Env:(\w+)\)", details):
                yield f"{command} {flag}: is read from {variable[1]}"
            if "..." in details:
                yield f"{command} {flag}: may be repeated"
            if "REQUIRED" in details:
                yield f"{command}: requires {flag}"
    for word in re.findall(r"^  (\w[\w-]*)", text.partition("\nSubcommands:\n")[2], re.M):
        yield from _commands(tree, deployment, (*words, word))


def _variables(tree, deployment):
    given = {"XDG_STATE_HOME": str(deployment.folder), "HOME": str(deployment.folder / "home")}
    lighthouse = deployment.serve(tree, "lighthouse", variables=given)
    lighthouse.wait_for_text("leading")
    if (deployment.folder / "lightship/leader.record").exists():
        yield "XDG_STATE_HOME: holds the default store, in lightship/"

    command = [sys.executable, SUPPORT / "option_variables.py", lighthouse.address]
    for variable in output_of(*command, env=tree.environment()).split():
        yield f"{variable}: is read by a trainer"

    command = [tree.binary, "run", "--replicas=1", "--http=off", "--", shutil.which("env")]
    for variable in re.findall(r"\b([A-Z_]+)=", output_of(*command, env={})):
        yield f"{variable}: is set by lightship run"


def _frozen_files(_tree, _deployment):
    """These are always this checkout's, since a release's samples may be added after it."""
    for folder in FROZEN:
        for file in (ROOT / folder).rglob("*"):
            if file.is_file() and "__pycache__" not in file.parts:
                digest = hashlib.sha256(file.read_bytes()).hexdigest()
                yield f"{file.relative_to(ROOT)}: has the SHA-256 {digest}"


# Each is recorded in released/NAME.txt.
READERS = {
    "cpp": _cpp,
    "python": _python,
    "commands": _commands,
    "variables": _variables,
    "servers": server_surface.read,
    "frozen-files": _frozen_files,
}


def released(name):
    return set((RELEASED / f"{name}.txt").read_text().splitlines())


def _subject(fact):
    return fact.partition(": ")[0]


def breaks(before, after):
    """Describes each way in which the facts `after` break a user of the facts `before`."""
    subjects = set(map(_subject, before))
    lost = {fact for fact in before - after if ": requires " not in fact}
    demanded = {fact for fact in after - before if ": requires " in fact}
    found = [f"new demand: {fact}" for fact in sorted(demanded) if _subject(fact) in subjects]
    for subject in sorted(set(map(_subject, lost))):
        found += [f"no longer true: {fact}" for fact in sorted(lost) if _subject(fact) == subject]
        now = sorted(after - before - demanded)
        found += [f"    now: {fact}" for fact in now if _subject(fact) == subject]
    return found


def buf():
    tools = f"{os.environ['PATH']}:{ROOT}/build/tools/conda/bin:{ROOT}/build/tools/venv/bin"
    path = shutil.which("buf", path=tools)
    assert path, "buf is missing; scripts/test installs it"
    return path


def proto_breaks(tree):
    """The rules are given here, so that loosening proto/buf.yaml cannot hide a break."""
    rules = '{"version": "v2", "breaking": {"use": ["FILE"]}}'
    command = [buf(), "breaking", "--config", rules, "--against", RELEASED / "proto"]
    done = subprocess.run(
        command, cwd=tree.source / "proto", capture_output=True, text=True, timeout=PATIENCE
    )
    return [f"buf breaking: {done.stdout}{done.stderr}"] if done.returncode else []
