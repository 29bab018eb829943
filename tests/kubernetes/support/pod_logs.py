"""Keeps the log of every container, which the kubelet would remove with its pod."""

import contextlib
import threading


class PodLogs:
    """`nodes` is the folder that holds the nodes' folders, and `folder` gets the logs."""

    def __init__(self, nodes, folder):
        folder.mkdir()
        self._nodes = nodes
        self._folder = folder
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._keep, daemon=True)
        self._thread.start()

    def stop(self):
        self._stopping.set()
        self._thread.join()

    def lines(self, namespace, prefix):
        """What the pods whose names start so have printed, the oldest line first."""
        found = []
        for log in self._folder.glob(f"{namespace}_{prefix}*"):
            for line in log.read_text().split("\n")[:-1]:
                time, _stream, _whole, text = line.split(" ", 3)
                # containerd leaves out the zeros at the end of a fraction.
                found.append((time.removesuffix("Z"), text))
        return [text for _time, text in sorted(found)]

    def _keep(self):
        while not self._stopping.wait(0.5):
            with contextlib.suppress(FileNotFoundError):
                for log in self._nodes.glob("*/log/pods/*/*/*.log"):
                    kept = self._folder / "_".join(log.parts[-3:])
                    if not kept.exists():
                        kept.hardlink_to(log)
