"""Turns the step in a torchft checkpoint into Lightship's saved progress. See docs/formats.md.

When a job starts from checkpoints, that is how the lighthouse knows whose is the latest.
"""

import base64

_MASK = 2**64 - 1


def at_step(step: int) -> dict[str, str]:
    """What lightship.Manager.load_state_dict takes."""
    # The step is field 1, as a varint that is padded so that the whole always has 16 bytes.
    varint = bytes(0x80 | step >> 7 * place & 0x7F for place in range(9)) + b"\0"
    body = b"LSSP\x01\x08" + varint
    return {"progress": base64.b64encode(body + _xxh3(body).to_bytes(8, "big")).decode()}


def _xxh3(data: bytes) -> int:
    """XXH3-64 of 16 bytes. The native module checks it, and offers no way to compute it."""
    low = int.from_bytes(data[:8], "little") ^ 0x6782737BEA4239B9
    high = int.from_bytes(data[8:], "little") ^ 0xAF56BC3B0996523A
    swapped = int.from_bytes(low.to_bytes(8, "little"), "big")
    product = low * high
    mixed = len(data) + swapped + high + (product & _MASK ^ product >> 64) & _MASK
    mixed = (mixed ^ mixed >> 37) * 0x165667919E3779F9 & _MASK
    return mixed ^ mixed >> 32
