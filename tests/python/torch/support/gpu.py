"""A GPU for a trainer: the real one with TEST_ON_GPU=1, and otherwise a pretence.

The pretence works with any build of PyTorch. CPU tensors are handed over as if they were on GPU 0,
and the stand-in of tests/nccl takes their memory for the GPU's.
"""

import ctypes
import os
import re
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import harness
from lightship import _gpu

REAL = os.environ.get("TEST_ON_GPU") == "1"
DEVICE = "cuda" if REAL else "cpu"
STAND_IN = os.environ.get("TEST_STAND_IN", harness.ROOT / "build/tests/nccl")
_DLPACK_CPU, _DLPACK_CUDA = 1, 2


def libraries():
    """What a trainer must load before it imports PyTorch, as paths and modes for dlopen.

    Lightship asks the loader for NCCL by name, and gets the first library of that name. So the
    stand-in must come before the real NCCL that a CUDA build of PyTorch loads. That build gets the
    stand-in too, which has few of its functions, so the real one is loaded globally to supply them.
    """
    if REAL:
        return []
    stand_ins = [f"{STAND_IN}/{name}" for name in ("libcuda.so.1", "libnccl.so.2")]
    # This process has imported PyTorch, so it has whichever real ones that needs.
    real = sorted(set(re.findall(r"/.*/lib(?:cuda|nccl)\.so[.\d]*$", _maps(), re.MULTILINE)))
    return [(path, os.RTLD_LOCAL) for path in stand_ins] + [(path, os.RTLD_GLOBAL) for path in real]


def start():
    """Sets up the real or the pretended GPU. A trainer calls it before anything else."""
    # Ranks can share a GPU if NCCL takes them to be on different hosts.
    os.environ["NCCL_HOSTID"] = f"process{os.getpid()}"
    if REAL:
        os.environ.update(
            NCCL_SOCKET_IFNAME="lo",
            NCCL_NET="Socket",
            NCCL_IB_DISABLE="1",
            NCCL_P2P_DISABLE="1",
            NCCL_SHM_DISABLE="1",
            NCCL_NVLS_ENABLE="0",
            NCCL_RAS_ENABLE="0",
            NCCL_MAX_CTAS="2",
        )
        torch.cuda.set_device(0)
        return
    control("unified")
    assert "libnccl" in _maps(), "start this trainer from ForkServer(gpu.libraries())"
    export = torch.utils.dlpack.to_dlpack
    torch.utils.dlpack.to_dlpack = lambda tensor: _moved(export(tensor), _DLPACK_CUDA)
    _gpu.index = lambda tensor: 0
    _gpu.current_stream = lambda gpu: 0
    # PyTorch's work on these tensors is on no stream, so the host must wait for the stand-in's.
    _gpu.own_stream = lambda: 0 if count("stall") else None
    _gpu.view = lambda buffer: torch.utils.dlpack.from_dlpack(
        _moved(buffer.export().__dlpack__(), _DLPACK_CPU)
    )
    _gpu.empty = lambda count, dtype, gpu: torch.empty(count, dtype=getattr(torch, dtype))


def mesh(backend="nccl"):
    """Returns the mesh of this replica's ranks."""
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = dist.FileStore(os.environ["TEST_STORE"], ranks)
    dist.init_process_group(backend if REAL else "gloo", store=store, rank=rank, world_size=ranks)
    return init_device_mesh(DEVICE, (ranks,))


def assert_used(backend, healed=False):
    """Checks that the tensors took the GPU's code path. Only the stand-in can tell."""
    if not REAL:
        assert count("allocations") > 0
        assert (count("collectives") > 0) == (backend == "nccl")
        assert not healed or (count("received_bytes") > 0) == (backend == "nccl")


def stall(stalled):
    """Holds up the stand-in's collectives. On a real GPU, keep the stream busy instead."""
    if not REAL:
        control("stall", stalled)


def count(name):
    """One of the stand-in's counters, which tests/nccl/stand_in/controls.h lists."""
    get = _driver().StandInGet
    get.restype = ctypes.c_int64
    return get(name.encode())


def control(name, value=1):
    _driver().StandInSet(name.encode(), ctypes.c_int64(value))


def _maps():
    return Path("/proc/self/maps").read_text()


def _driver():
    return ctypes.CDLL(f"{STAND_IN}/libcuda.so.1")


def _moved(capsule, device):
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    # A DLTensor starts with its data and then its device.
    ctypes.c_int.from_address(pointer_of(capsule, b"dltensor") + 8).value = device
    return capsule
