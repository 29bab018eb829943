"""Real servers and trainers, and the ways in which an operator looks at them."""

import contextlib
import http.client
import json
import os
import re
import shutil
import subprocess
import time
import urllib.parse
from pathlib import Path

import pytest

import puppet
from harness import BINARY, PATIENCE, Job, Process, environment

TOOLS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lightship/monitoring"


def program(name):
    """The path of another project's program. Without it the test is skipped, but not in CI."""
    path = shutil.which(name, path=f"{TOOLS}/bin:{TOOLS}/conda/bin:{os.environ['PATH']}")
    if not path:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"{name} is missing; see scripts/monitoring-tools --help")
    return path


def direct():
    """An environment in which nothing goes through a proxy."""
    return {k: v for k, v in environment().items() if not k.lower().endswith("_proxy")}


def run(*command, code=0, stdin=None):
    """Returns the output, or the errors if `code` is a failure."""
    done = subprocess.run(
        command, env=direct(), input=stdin, capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done.stderr if code else done.stdout


def eventually(look, check=bool):
    """Calls `look` until `check` likes the result, and returns that."""
    deadline = time.monotonic() + PATIENCE / 2
    while not check(seen := look()):
        assert time.monotonic() < deadline, f"gave up, having last seen: {seen}"
        time.sleep(0.1)
    return seen


def fetch(url, method="GET", body=None, headers=None, token=None, tls=None):
    """The status code and the text."""
    parts = urllib.parse.urlsplit(url)
    connection = (
        http.client.HTTPSConnection(parts.netloc, timeout=PATIENCE, context=tls)
        if parts.scheme == "https"
        else http.client.HTTPConnection(parts.netloc, timeout=PATIENCE)
    )
    headers = ({"Content-Type": "application/json"} if body is not None else {}) | (headers or {})
    if token:
        headers["Authorization"] = f"Bearer {token}"
    with contextlib.closing(connection):
        target = url.split(parts.netloc, 1)[1]
        connection.request(method, target, None if body is None else json.dumps(body), headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


class Server(Process):
    def __init__(self, *arguments):
        super().__init__([BINARY, *map(str, arguments)], direct())

    @property
    def address(self):
        return self.wait_for_text("listening on ").split()[-1]

    @property
    def url(self):
        return re.search(r"https?://[^/]+/", self.wait_for_text("://"))[0]

    def cli(self, *arguments, code=0):
        return run(BINARY, *map(str, arguments), "--address", self.address, code=code)

    def status(self, *flags):
        return json.loads(self.cli("status", "--json", *flags))

    def history(self, *flags):
        return [json.loads(line) for line in self.cli("events", "--json", *flags).splitlines()]

    def await_status(self, pattern):
        return eventually(lambda: self.cli("status"), re.compile(pattern, re.M).search)

    def await_event(self, kind, **fields):
        """The latest such event, once its figures are final."""
        wanted = {"kind": f"KIND_{kind.upper()}", "pending": False, **fields}.items()
        events = eventually(self.history, lambda seen: any(wanted <= e.items() for e in seen))
        return [event for event in events if wanted <= event.items()][-1]

    def metric(self, name):
        """The sum of the samples whose line starts like that."""
        lines = fetch(self.url + "metrics")[1].splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


class Site:
    """The processes of one test."""

    def __init__(self, folder):
        self.folder = folder
        self._stack = contextlib.ExitStack()
        self._cue_files = {}

    def keep(self, process):
        self._stack.callback(lambda: print(process.output[-3000:]))
        self._stack.callback(process.close)
        return process

    def serve(self, *arguments):
        server = self.keep(Server(*arguments))
        server.wait_for_text("listening on ")
        return server

    def lighthouse(self, *flags, listen="127.0.0.1:0", store="memory:", http="127.0.0.1:0"):
        return self.serve(
            "lighthouse", "--listen", listen, "--store", store, "--http", http, *flags
        )

    def write(self, name, text):
        (self.folder / name).write_text(text)
        return self.folder / name

    def start(self, server, replica, cue=None, size=1000, step_time=0.01, **options):
        """One rank, of the job llm unless the options say otherwise."""
        cue_file = self.folder / f"cue-{len(self._cue_files)}"
        if cue:
            cue_file.write_text(cue)
        options = {"job": "llm", "replica": replica, **options}
        job = Job(options.pop("address", server.address))
        process = self.keep(job.spawn(puppet.train, str(cue_file), size, step_time, **options))
        self._cue_files[process] = cue_file
        return process

    def train(self, server, names, **options):
        """Starts replicas, and returns once they have all committed some steps together."""
        processes = [self.start(server, name, **options) for name in names]
        for process in processes:
            eventually(lambda p=process: len(p.events("committed", members=len(names))) >= 5)
        return processes

    def cue(self, process, word):
        self.write("staged", word).replace(self._cue_files[process])

    def pause(self, process, point):
        before = len(process.events("paused"))
        self.cue(process, f"pause {point}")
        eventually(lambda: len(process.events("paused")) > before)

    def close(self):
        self._stack.close()


def await_commit(process):
    """Waits for its next one."""
    before = len(process.events("committed"))
    eventually(lambda: len(process.events("committed")) > before)
