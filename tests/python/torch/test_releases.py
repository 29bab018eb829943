"""The range of PyTorch's releases, and the rule that one module has all its private names."""

import ast
import functools
import importlib
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tomllib

import harness
from lightship.torch._releases import NEWEST, OLDEST

PACKAGE = harness.ROOT / "client/python/lightship"
NEXT = f"{NEWEST[0]}.{NEWEST[1] + 1}"
NOT_PYTORCHS = {"self", "cls", *sys.stdlib_module_names}
OF_NAMED_TUPLES = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}
# The modules whose own private names each adapter may use.
ADAPTED = {
    "lightning": ["lightning.pytorch", "lightning.fabric.loggers", "torchmetrics.metric"],
    "torchft": ["lightship.torchft.manager"],
    "transformers": ["transformers.trainer", "transformers.integrations.integration_utils"],
}


def import_beside_an_empty_pytorch(folder, version, distributed=True):
    """Returns the errors and warnings. That PyTorch has a version and nothing to train with."""
    (folder / "torch").mkdir()
    (folder / "torch/__init__.py").write_text(f"__version__ = {version!r}")
    (folder / "torch/distributed.py").write_text(f"is_available = lambda: {distributed}")
    program = """if True:
        import lightship
        for _ in range(2):
            try:
                import lightship.torch
            except Exception as error:
                print(error)
        """
    command = [sys.executable, "-W", "always", "-c", program]
    ended = subprocess.run(
        command, cwd=folder, env=harness.environment(), capture_output=True, text=True, check=True
    )
    return ended.stdout, ended.stderr


@pytest.mark.parametrize("version", ["1.13.1+cu117", "2.6.0", "2.6.0a0+df5bbc0.nv24.11"])
def test_an_older_release_is_refused_before_anything_else_fails(tmp_path, version):
    errors, _ = import_beside_an_empty_pytorch(tmp_path, version)
    assert errors.count(f"needs PyTorch 2.7 or later, and this is {version}; upgrade") == 2


def test_a_build_without_torch_distributed_is_refused(tmp_path):
    errors, _ = import_beside_an_empty_pytorch(tmp_path, "2.8.0", distributed=False)
    assert "needs torch.distributed" in errors


@pytest.mark.parametrize(
    "version",
    ["2.7.0a0+7c8ec84.nv25.03", "2.8.0a0+gitabc", "2.10.0+rocm7.1", "2.16.0.dev20261001+cu130"],
)
def test_nightly_local_and_vendor_builds_count_as_their_release(tmp_path, version):
    errors, warnings = import_beside_an_empty_pytorch(tmp_path, version)
    assert version not in errors and not warnings


@pytest.mark.parametrize("version", [f"{NEXT}.0.dev20270101+cpu", "3.0.0", "unknown"])
def test_a_newer_release_gets_one_warning(tmp_path, version):
    errors, warnings = import_beside_an_empty_pytorch(tmp_path, version)
    assert version not in errors
    assert warnings.count(f"and this is {version}. It relies") == 1


def test_the_extra_and_the_docs_have_the_same_range():
    project = tomllib.loads((harness.ROOT / "pyproject.toml").read_text())["project"]
    assert "torch>={}.{}".format(*OLDEST) in project["optional-dependencies"]["torch"]
    table = (harness.ROOT / "docs/pytorch-releases.md").read_text()
    listed = {int(minor) for minor in re.findall(r"^\| 2\.(\d+)\.\d+ \|", table, re.MULTILINE)}
    assert listed == set(range(OLDEST[1], NEWEST[1] + 1))


def is_private(dotted):
    return any(re.fullmatch(r"_+[A-Za-z]\w*(?<!__)", part) for part in dotted.split("."))


def private_names(source):
    """Yields the private names in `source` that are PyTorch's, or could be."""
    nodes = list(ast.walk(ast.parse(source)))
    others = NOT_PYTORCHS | {node.name for node in nodes if isinstance(node, ast.ClassDef)}
    for node in nodes:
        match node:
            case ast.Import(names=names):
                paths = [each.name for each in names if each.name.startswith("torch.")]
            case ast.ImportFrom(module=str(module), names=names) if re.match(r"torch\b", module):
                paths = [f"{module}.{each.name}" for each in names]
            case (
                ast.Attribute(value=owner, attr=name)
                | ast.Call(
                    func=ast.Name(id="getattr" | "hasattr" | "setattr" | "delattr"),
                    args=[owner, ast.Constant(value=name), *_],
                )
            ):
                paths = [] if ast.unparse(owner) in others or name in OF_NAMED_TUPLES else [name]
            case ast.Constant(value=str(text)) if re.fullmatch(r"torch\.[\w.]+", text):
                paths = [text]
            case _:
                paths = []
        yield from filter(is_private, paths)


@functools.cache
def names_of_the_framework(folder):
    """The private methods and attributes that the source of this adapter's framework defines."""
    names = set()
    for module in ADAPTED.get(folder, ()):
        origin = Path(importlib.util.find_spec(module).origin)
        for file in origin.parent.rglob("*.py") if origin.stem == "__init__" else [origin]:
            names.update(re.findall(r"(?:def |self\.)(_\w+)", file.read_text()))
    return names


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch._C import Graph",
        "from torch.distributed import _functional_collectives as functional",
        "tensor._version",
        "self._model._buffers",
        "getattr(module, '_orig_mod', module)",
        "importlib.import_module('torch._dynamo')",
    ],
)
def test_each_way_to_reach_a_private_name_is_seen(source):
    assert len(list(private_names(source))) == 1


@pytest.mark.skipif(not importlib.util.find_spec("lightning"), reason="it reads the frameworks")
def test_one_module_has_all_of_pytorchs_private_names():
    files = [*PACKAGE.rglob("*.py"), *(harness.ROOT / "examples").rglob("*.py")]
    found = {
        path: set(private_names(path.read_text())) - names_of_the_framework(path.parent.name)
        for path in files
    }
    assert found.pop(PACKAGE / "torch/_private.py")
    assert not {path: names for path, names in found.items() if names}


@pytest.mark.core
def test_no_subclass_uses_a_private_name_that_it_inherits_from_pytorch():
    for path in (PACKAGE / "torch").glob("_[a-z]*.py"):
        module = importlib.import_module(f"lightship.torch.{path.stem}")
        for node in ast.parse(path.read_text()).body:
            if not isinstance(node, ast.ClassDef) or path.stem == "_private":
                continue
            bases = getattr(module, node.name).__mro__
            theirs = {n for b in bases if b.__module__.startswith("torch") for n in vars(b)}
            used = set(re.findall(r"\w+", ast.unparse(node)))
            assert not list(filter(is_private, theirs & used)), node.name
