"""A long cable between two network devices. Not every kernel has netem, and all have these."""

import fcntl
import os
import select
import struct
import time
from collections import deque

from compare.processes import Tell

# From linux/if_tun.h.
_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_IFF_TAP, _IFF_NO_PI, _IFF_VNET_HDR = 0x0002, 0x1000, 0x4000
_TUN_F_CSUM, _TUN_F_TSO4 = 0x01, 0x02
_LARGEST_FRAME = 1 << 17


def _tap(name: str) -> int:
    """Makes a device whose frames this process reads and writes, a run of TCP segments as one."""
    tap = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    flags = _IFF_TAP | _IFF_NO_PI | _IFF_VNET_HDR
    fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", name.encode(), flags))
    fcntl.ioctl(tap, _TUNSETOFFLOAD, _TUN_F_CSUM | _TUN_F_TSO4)
    return tap


def cable(tell: Tell, one: str, other: str, seconds: float) -> None:
    """Makes two devices. What either sends arrives at the other so much later."""
    taps = [_tap(one), _tap(other)]
    tell("ready")
    # The devices' rate limits bound what is on its way.
    travelling: deque[tuple[float, int, bytes]] = deque()
    while True:
        wait = max(0.0, travelling[0][0] - time.monotonic()) if travelling else None
        readable, _, _ = select.select(taps, [], [], wait)
        now = time.monotonic()
        for tap in readable:
            far = taps[tap == taps[0]]
            travelling.append((now + seconds, far, os.read(tap, _LARGEST_FRAME)))
        while travelling and travelling[0][0] <= now:
            _, tap, frame = travelling.popleft()
            try:
                os.write(tap, frame)
            except OSError:
                continue  # The far device is down.
