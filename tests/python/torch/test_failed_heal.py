"""A joiner's connection for its heal breaks, and the lighthouse is slow to end the epoch."""

import contextlib
import os
import signal
import socket
import threading
import time

import pytest

import harness
from cluster import Cluster, stop
from lightship.torch import Replica
from trainer import emit, pause
from training import loss, me, report_commit, scratch, sgd, small_model, until_stopped


def dialled_connections():
    """Those that this process has made to a peer. A joiner makes them only for its heal."""
    sockets = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            sockets.append(socket.socket(fileno=os.dup(descriptor)))
    sockets = [each for each in sockets if each.family != socket.AF_UNIX]
    own = [
        s.getsockname() for s in sockets if s.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
    ]
    lighthouse, found = int(os.environ["LIGHTSHIP_ADDRESS"].rsplit(":", 1)[1]), []
    for each in sockets:
        with contextlib.suppress(OSError):
            if each.getpeername()[1] != lighthouse and each.getsockname() not in own:
                found.append(each)
    return found


def cut_the_heal():
    harness.wait_until((scratch() / "paused").exists)
    connections = harness.wait_until(dialled_connections)
    emit("connected")
    harness.wait_until((scratch() / "cut").exists)
    for connection in connections:
        connection.shutdown(socket.SHUT_RDWR)


def train():
    model = small_model()
    optimizer = sgd(model)

    def save():
        if me() == 0 and (scratch() / "hold").exists():
            (scratch() / "hold").rename(scratch() / "paused")
            pause()
        return 1

    if me() == 1:
        threading.Thread(target=cut_the_heal, daemon=True).start()
    # The donor has learned an order for its buckets, which the joiner gets only with the state.
    with Replica(model, optimizer, bucket_bytes=16) as replica:
        replica.register_state("x", save=save, load=lambda _: None, replicated=False)
        for _ in until_stopped(replica):
            optimizer.zero_grad()
            for _ in replica.batches():
                loss(model, 1).backward()
            emit("committing")
            if replica.commit():
                optimizer.step()
                report_commit(replica)


@pytest.mark.parametrize("heal", ["overlapped", "rolling"])
def test_a_joiner_whose_heal_fails_is_healed_again(fork_server, tmp_path, heal):
    with (
        contextlib.closing(harness.Lighthouse()) as lighthouse,
        contextlib.closing(harness.Job(lighthouse.address)) as job,
    ):
        cluster = Cluster(fork_server, job, tmp_path, {"heal": heal})
        donor = cluster.start(train, 0)
        donor.contributed(step=35)
        (tmp_path / "hold").touch()
        joiner = cluster.start(train, 1)
        donor[0].wait_for("paused")
        joiner[0].wait_for("connected")
        lighthouse.signal(signal.SIGSTOP)
        (tmp_path / "cut").touch()
        joiner[0].wait_for("committing")
        donor[0].resume()
        time.sleep(
            0.5
        )  # Nothing shows when the layouts have been compared, unless that goes wrong.
        lighthouse.signal(signal.SIGCONT)
        joiner.contributed()
        stop([donor, joiner])
