"""`lightship lighthouse` with the flags of `torchft_lighthouse`."""

import argparse
import signal
import sys

from lightship._errors import LightshipError
from lightship._extension import native
from lightship.torchft import _address
from lightship.torchft.coordination import CONSENT, LighthouseServer, has_consent

_PORT = 29510


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "torchft_lighthouse",
        description="Runs a Lightship lighthouse, and prints the trainers' TORCHFT_LIGHTHOUSE.",
        epilog="Any other flag goes to `lightship lighthouse`, such as --token-key-file.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--bind", help=f"127.0.0.1:{_PORT} by default, or [::]:{_PORT} with --insecure")
    add("--min_replicas", type=int, default=1, help="goes into the address that is printed")
    add("--heartbeat_timeout_ms", type=int, help="goes into the address that is printed")
    add("--join_timeout_ms", type=int, help="has no effect")
    add("--quorum_tick_ms", type=int, help="has no effect")
    add("--insecure", action="store_true", help=f"ask nobody for credentials, as {CONSENT}=1 does")
    add("-V", "--version", action="version", version=f"lightship {native.VERSION}")
    return parser


def _explain(given: argparse.Namespace, address: str) -> None:
    """Says which flags would otherwise pass for being in force."""
    for flag in ("join_timeout_ms", "quorum_tick_ms"):
        if getattr(given, flag) is not None:
            print(f"--{flag} has no effect on Lightship", file=sys.stderr)
    if given.bind is None and not (given.insecure or has_consent()):
        print("only this machine is served; see --bind and --insecure", file=sys.stderr)
    if address != _address.parse(address).location:
        print(
            "--min_replicas and --heartbeat_timeout_ms hold only for trainers that are given this "
            "whole address, with the part after the '?'",
            file=sys.stderr,
        )


def main() -> int:
    given, flags = _parser().parse_known_args()
    host = "[::]" if given.insecure or has_consent() else "127.0.0.1"
    try:
        server = LighthouseServer(
            given.bind or f"{host}:{_PORT}",
            given.min_replicas,
            heartbeat_timeout_ms=given.heartbeat_timeout_ms,
            flags=[*flags, "--insecure"] if given.insecure else flags,
        )
    except LightshipError as error:
        print(error, file=sys.stderr)
        return 1
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: server.send_signal(number))
    _explain(given, server.address())
    print(f"TORCHFT_LIGHTHOUSE={server.address()}", flush=True)
    status = server.wait()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())
