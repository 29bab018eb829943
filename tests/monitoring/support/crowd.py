"""Many replicas that only ask to join, on one stream, since real ones would not fit."""

import contextlib
import threading

import grpc

from harness import OPTIONS


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def encode(fields):
    """Protobuf from a dict by field number. A float is a fixed64, and a list is repeated."""
    out = b""
    for number, values in fields.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, int):
                out += varint(number << 3) + varint(value)
            elif isinstance(value, float):
                out += varint(number << 3 | 1) + int(value).to_bytes(8, "little")
            else:
                body = value.encode() if isinstance(value, str) else encode(value)
                out += varint(number << 3 | 2) + varint(len(body)) + body
    return out


@contextlib.contextmanager
def spares(address, count, max_replicas):
    """They are named r1, r2 and so on, in a job llm that has the harness's options."""
    timeouts = {6: OPTIONS["heartbeat_timeout"] * 1000, 7: OPTIONS["straggler_timeout"] * 1000}
    settings = {1: 1, 2: 1, 3: max_replicas, 4: 1, **timeouts, 8: 30_000, 9: 10, 10: 100}
    channels = range(1, count + 1)
    done = threading.Event()

    def hello(n):
        endpoint = {1: float(n), 3: "unix:/nonexistent"}
        return {1: 1, 2: "llm", 4: f"r{n}", 6: endpoint, 7: settings, 12: f"node-{n // 8}"}

    def requests():
        yield encode({1: [{1: n, 2: hello(n)} for n in channels]})
        joins = encode({1: [{1: n, 3: {8: {1: {}}}} for n in channels]})
        while not done.wait(0.5):
            yield joins

    def listen(responses):
        with contextlib.suppress(grpc.RpcError):
            for _ in responses:
                pass

    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.stream_stream("/lightship.v1.LighthouseService/Session")(requests())
        threading.Thread(target=listen, args=[call], daemon=True).start()
        try:
            yield
        finally:
            done.set()
