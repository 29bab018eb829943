"""Onlookers that read a lighthouse as fast as it answers."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

from watching import fetch


@contextlib.contextmanager
def busy_readers(server, threads_each=2):
    """Yields the count of answers so far, by kind. A refusal fails the block."""
    done = threading.Event()
    answers = {"metrics": 0, "api/view": 0, "grpc": 0}

    def read(kind):
        while not done.is_set():
            if kind == "grpc":
                channel.unary_unary("/lightship.v1.StatusService/GetStatus")(b"")
            else:
                assert fetch(server.url + kind)[0] == 200
            answers[kind] += 1

    with (
        grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel,
        ThreadPoolExecutor(len(answers) * threads_each) as pool,
    ):
        futures = [pool.submit(read, kind) for kind in list(answers) * threads_each]
        try:
            yield answers
        finally:
            done.set()
        for future in futures:
            future.result()
