"""Starts trainers by forking a process that has imported PyTorch, which saves seconds on each."""

import ctypes
import gc
import importlib
import itertools
import json
import os
import runpy
import socket
import subprocess
import sys
import traceback
from types import SimpleNamespace

import harness

_MAX_MESSAGE = 1 << 20


class ForkServer:
    """It first loads the shared `libraries`, each a path and a mode for dlopen.

    It also imports any further `modules` that the trainers need.
    """

    def __init__(self, libraries=(), modules=()):
        self._numbers = itertools.count()
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            command = [sys.executable, __file__, json.dumps(libraries), *modules]
            self._process = subprocess.Popen(command, stdin=theirs, env=harness.environment())

    def call(self, *request, descriptors=()):
        number = next(self._numbers)
        socket.send_fds(self._socket, [json.dumps([number, *request]).encode()], descriptors)
        # A test that timed out in a call has left its answer unread.
        while True:
            answered, answer = json.loads(self._socket.recv(_MAX_MESSAGE))
            if answered == number:
                return answer

    def close(self):
        self._socket.close()
        self._process.wait()


class Forked(harness.Process):
    """`command` is a file, the name of a function in it, and that function's keywords."""

    def __init__(self, server, command, env):
        self._server = server
        super().__init__(command, env)

    def _start(self, command, env):
        (their_in, our_in), (our_out, their_out) = os.pipe(), os.pipe()
        pid = self._server.call("fork", *command, env, descriptors=[their_in, their_out])
        os.close(their_in)
        os.close(their_out)
        return SimpleNamespace(
            pid=pid,
            stdin=os.fdopen(our_in, "wb"),
            stdout=os.fdopen(our_out, "rb"),
            wait=lambda: self._server.call("reap", pid),
        )

    def _ending(self):
        fields = self._server.call("ending", self.pid)
        return fields and os.waitid_result(fields)


def _be_trainer(descriptors, path, name, keywords, env):
    """Runs a trainer. It ends by _exit, since tearing PyTorch down takes longer than most tests."""
    try:
        for source, target in zip((*descriptors, descriptors[1]), range(3), strict=True):
            os.dup2(source, target)
        os.environ.clear()
        os.environ.update(env)
        sys.modules["torch"].seed()
        function = runpy.run_path(path)[name]
        getattr(function, "body", function)(**keywords)
    except SystemExit as ending:
        if isinstance(ending.code, int):
            os._exit(ending.code)
        traceback.print_exc()
        os._exit(1)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _answer(verb, arguments, descriptors):
    if verb == "ending":
        return os.waitid(os.P_PID, *arguments, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    if verb == "reap":
        return os.waitpid(*arguments, 0)
    if (pid := os.fork()) == 0:
        _be_trainer(descriptors, *arguments)
    os.setpgid(pid, pid)
    for descriptor in descriptors:
        os.close(descriptor)
    return pid


def _serve(libraries, modules):
    for path, mode in libraries:
        ctypes.CDLL(path, mode)
    # The first optimizer step would import torch._dynamo. No Lightship object is ever made here.
    for module in ("pytest", "torch._dynamo", "lightship.torch", "cluster", "training", *modules):
        importlib.import_module(module)
    sys.stdout.reconfigure(line_buffering=True)
    gc.freeze()
    requests = socket.socket(fileno=0)
    while True:
        message, descriptors, _, _ = socket.recv_fds(requests, _MAX_MESSAGE, 2)
        if not message:
            os._exit(0)
        number, verb, *arguments = json.loads(message)
        requests.send(json.dumps([number, _answer(verb, arguments, descriptors)]).encode())


if __name__ == "__main__":
    _serve(json.loads(sys.argv[1]), sys.argv[2:])
