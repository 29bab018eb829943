"""The native module beside other copies of gRPC, Protobuf and Gloo. This file imports none."""

import ast
import importlib
import itertools
import os
import subprocess
import sys

import pytest

from harness import ROOT


def use_lightship():
    import lightship

    with lightship.Manager(min_replicas=2) as manager:
        values = memoryview(bytearray(8)).cast("d")
        values[0] = 1.5
        manager.register_state("state", save=lambda: {"a": 1}, load=id)
        for _ in manager.steps(1):
            assert manager.allreduce(values).wait()
            assert manager.should_commit()
        assert values[0] == 3


def use_torch():
    import torch

    distributed = torch.distributed
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    distributed.all_reduce(torch.ones(4))
    distributed.destroy_process_group()


def use_grpc():
    import grpc

    with grpc.insecure_channel(
        os.environ["LIGHTSHIP_ADDRESS"], [("grpc.enable_http_proxy", 0)]
    ) as channel:
        grpc.channel_ready_future(channel).result(100)


def imports(*order):
    for name in order:
        importlib.import_module(name)
    for name in (*order, "torch", "grpc"):
        globals()[f"use_{name}"]()


def imports_with_global_flags():
    sys.setdlopenflags(os.RTLD_NOW | os.RTLD_GLOBAL)
    importlib.import_module("lightship")
    assert sys.getdlopenflags() & os.RTLD_GLOBAL
    sys.setdlopenflags(os.RTLD_NOW)
    imports("torch", "lightship", "grpc")


def imports_nothing_else():
    use_lightship()
    assert not {"numpy", "torch", "grpc"} & set(sys.modules)


def run_beside_a_plain_peer(job, *call, env=None):
    for process in (job.spawn(*call, env=env), job.spawn(imports_nothing_else)):
        process.wait()


@pytest.mark.parametrize(
    "order", list(itertools.permutations(["lightship", "torch", "grpc"])), ids="-".join
)
def test_every_order_of_import_works(job, order):
    run_beside_a_plain_peer(job, imports, *order)


@pytest.mark.parametrize("order", [("torch", "lightship"), ("lightship", "torch")], ids="-".join)
def test_torch_may_be_loaded_globally(job, order):
    run_beside_a_plain_peer(job, imports, *order, env={"TORCH_USE_RTLD_GLOBAL": "1"})


def test_the_module_is_loaded_locally_whatever_the_flags(job):
    run_beside_a_plain_peer(job, imports_with_global_flags)


def test_the_stub_has_the_modules_names():
    def declared(node):
        kinds = (ast.ClassDef, ast.FunctionDef)
        return {child.name: child for child in node.body if isinstance(child, kinds)}

    def public(names):
        return {name for name in names if name[0] != "_" and not name.isupper()}

    module = importlib.import_module("lightship._native")
    stub = declared(ast.parse((ROOT / "client/python/lightship/_native.pyi").read_text()))
    assert public(stub) == public(vars(module))
    for name, node in stub.items():
        if isinstance(node, ast.ClassDef):
            assert public(declared(node)) == public(vars(getattr(module, name)))


def test_the_module_exports_one_symbol_and_needs_no_shared_grpc_or_torch():
    module = importlib.import_module("lightship._native").__file__
    assert module.startswith(str(ROOT))
    exported = subprocess.check_output(["nm", "-D", "--defined-only", "-j", module], text=True)
    assert exported.split() == ["PyInit__native"]
    lines = subprocess.check_output(["ldd", module], text=True).splitlines()
    needed = "".join(line for line in lines if "-lightship.so" not in line)  # A wheel's own copies.
    assert not [name for name in ("grpc", "gpr", "upb", "torch") if f"lib{name}" in needed]
