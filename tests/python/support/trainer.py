"""The inside of a process that Job.spawn starts: it runs one function, and talks to the test."""

import json
import os
import runpy
import sys

MARK = "@event "


def emit(event, **fields):
    """Sends an event to the test, which reads it with Process.wait_for or Process.events."""
    os.write(1, f"\n{MARK}{json.dumps({'event': event, **fields})}\n".encode())


def pause(event="paused", **fields):
    """Emits, and blocks until the test calls Process.resume."""
    emit(event, **fields)
    if not os.read(0, 1):
        sys.exit("the test has gone")


def loaded_libraries(pid="self"):
    with open(f"/proc/{pid}/maps") as maps:
        paths = {line.rstrip("\n").split(maxsplit=5)[-1] for line in maps}
    return sorted(path for path in paths if ".so" in os.path.basename(path))


if __name__ == "__main__":
    path, function, arguments = sys.argv[1:]
    sys.path.insert(0, os.path.dirname(path))
    runpy.run_path(path)[function](*json.loads(arguments))
