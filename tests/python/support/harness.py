"""Real lighthouses and real trainers for the tests. conftest.py offers them as fixtures."""

import contextlib
import inspect
import json
import os
import signal
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import trainer

ROOT = Path(__file__).resolve().parents[3]
BINARY = os.environ.get("LIGHTSHIP_TEST_BINARY", str(ROOT / "build/bin/lightship"))
# Every wait ends on its condition. This only bounds a failure, on a machine that may be busy.
PATIENCE = 120
# So that no trainer is dropped for being starved. A kill is noticed at once all the same.
OPTIONS = {"heartbeat_timeout": 30, "straggler_timeout": 200, "lighthouse_timeout": PATIENCE}
_OWN_GROUP = {"process_group": 0} if sys.version_info >= (3, 11) else {"start_new_session": True}


def wait_until(condition, what="the condition"):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.005)
    return result


def environment(**options):
    """Copies this process's environment, with `options` in place of its job settings."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("LIGHTSHIP_") and name not in ("RANK", "WORLD_SIZE")
    }
    return {
        **kept,
        "PYTHONPATH": f"{ROOT / 'client/python'}:{Path(__file__).parent}",
        "PYTHONFAULTHANDLER": "1",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        **{f"LIGHTSHIP_{name.upper()}": str(value) for name, value in options.items()},
    }


class Process:
    """A child in a process group of its own, whose output is collected."""

    def __init__(self, command, env):
        self._child = self._start(command, env)
        self.pid = self._child.pid
        self._lines = []
        self._events = []
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _start(self, command, env):
        return subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            **_OWN_GROUP,
        )

    def _read(self):
        with self._child.stdout as lines:
            for raw in lines:
                line = raw.decode(errors="replace")
                if line.startswith(trainer.MARK):
                    self._events.append(json.loads(line.removeprefix(trainer.MARK)))
                if line.strip():
                    self._lines.append(line)

    @property
    def output(self):
        return "".join(self._lines)

    def events(self, event, **fields):
        """Lists the events emitted so far with this name and these values."""
        wanted = {"event": event, **fields}.items()
        return [found for found in list(self._events) if wanted <= found.items()]

    def wait_for(self, event, where=lambda event: True, **fields):
        """The first such event, once there is one."""
        return self._await(lambda: next(filter(where, self.events(event, **fields)), None), event)

    def wait_for_text(self, text):
        """The first line of output that has `text`."""
        return self._await(lambda: next((line for line in self._lines if text in line), None), text)

    def _await(self, find, what):
        wait_until(lambda: find() or not self._reader.is_alive(), repr(what))
        found = find()
        assert found, f"the process ended without {what!r}:\n{self.output}"
        return found

    def resume(self):
        """Ends one trainer.pause."""
        os.write(self._child.stdin.fileno(), b"\n")

    def signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        """SIGKILL for this process alone. Its children live on until the test ends."""
        self.signal(signal.SIGKILL)
        wait_until(self._ending, "the process to die")

    def wait(self, status=0):
        """Waits for the process to end with `status`, which is negative for a signal."""
        ending = wait_until(self._ending, "the process to end")
        self._end_group()
        actual = ending.si_status if ending.si_code == os.CLD_EXITED else -ending.si_status
        assert actual == status, f"the process ended with {actual}:\n{self.output}"
        return self

    def close(self):
        self._end_group()
        self._child.wait()
        self._child.stdin.close()

    # The process is not reaped before close, so its id cannot pass to another.
    def _ending(self):
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)

    def _end_group(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._reader.join(PATIENCE)


class Lighthouse(Process):
    def __init__(self, listen="127.0.0.1:0", store="memory:", binary=BINARY):
        command = [binary, "lighthouse", "--http=off", "--listen", listen, "--store", store]
        super().__init__(command, environment())
        self.address = self.wait_for_text("listening on ").split()[-1]


class Job:
    """One job on a lighthouse, and its trainers: processes, or Managers in this process."""

    def __init__(self, address):
        self.options = {"address": address, "job": f"test-{uuid.uuid4().hex[:8]}", **OPTIONS}
        self.processes = []
        self._managers = []

    def spawn(self, function, *arguments, env=None, **options):
        """Calls a module-level function in a new process, with arguments that JSON can hold.

        The options reach it as environment variables, so it can call a bare Manager().
        """
        call = [inspect.getfile(function), function.__name__, json.dumps(arguments)]
        return self.run([sys.executable, trainer.__file__, *call], env=env, **options)

    def run(self, command, env=None, **options):
        process = Process(command, environment(**(self.options | options)) | (env or {}))
        self.processes.append(process)
        return process

    def manager(self, **options):
        import lightship

        manager = lightship.Manager(**(self.options | {"drain_on_sigterm": False} | options))
        self._managers.append(manager)
        return manager

    def on_threads(self, body, count, ranks=1, **options):
        """Calls body(manager, index) for each rank of `count` replicas, and lists the results."""
        managers = [
            self.manager(
                replica=f"r{index // ranks}",
                rank=index % ranks,
                ranks_per_replica=ranks,
                **({"min_replicas": count, "max_replicas": count} | options),
            )
            for index in range(count * ranks)
        ]
        with ThreadPoolExecutor(len(managers)) as pool:
            futures = [pool.submit(body, manager, i) for i, manager in enumerate(managers)]
            try:
                for future in as_completed(futures, PATIENCE):
                    future.result()
            finally:
                for manager in managers:
                    manager.close()
        return [future.result() for future in futures]

    def close(self):
        for manager in self._managers:
            manager.close()
        for process in self.processes:
            process.close()
            print(f"--- process {process.pid}\n{process.output[-8000:]}")
