"""A checkpoint's manifest, which has a hash of every other file and of itself.

Damage raises OSError, and a layout that this release does not know raises StateError.
"""

import hashlib
import json
import platform
import re
from typing import Any, NamedTuple

import torch

from lightship._errors import StateError
from lightship.torch import _threads
from lightship.torch._checkpoint_directory import Directory

NAME = "lightship.json"
VERSION = 2

_MAX_BYTES = 64 << 20
_BLOCK_BYTES = 8 << 20
# The last field is the hash of all the bytes before it. Later layouts must end in the same way.
_SEAL = re.compile(rb', "manifest_sha256": "([0-9a-f]{64})"\}\n\Z')


class File(NamedTuple):
    size: int
    sha256: str


class Manifest(NamedTuple):
    step: int
    progress: dict[str, Any]
    files: dict[str, File]
    # The paths of DTensors that only the same number of ranks can load.
    bound_to_ranks: list[str]
    # The stage of a pipeline that each rank had. A manifest without them is not a pipeline's.
    stages: tuple[int, ...] = ()
    version: int = VERSION

    def encode(self) -> bytes:
        files = {name: file._asdict() for name, file in self.files.items()}
        tools = {"python": platform.python_version(), "torch": str(torch.__version__)}
        fields = {"version": self.version, **self._asdict(), "files": files, "written_with": tools}
        if not any(self.stages):
            del fields["stages"]
        body = json.dumps(fields)
        head = body.removesuffix("}").encode()
        return head + f', "manifest_sha256": "{hashlib.sha256(head).hexdigest()}"}}\n'.encode()


def fetch(directory: Directory, folder: str) -> bytes | None:
    """The manifest's bytes, or None if there is none."""
    try:
        with directory.open(folder, NAME) as stream:
            return stream.read(_MAX_BYTES)
    except (FileNotFoundError, NotADirectoryError):
        return None


def decode(content: bytes | None, where: str) -> Manifest:
    if content is None:
        raise OSError(f"its {NAME} is missing")
    try:
        fields = json.loads(content)
        version, seal = fields["version"], _SEAL.search(content)
        if seal and hashlib.sha256(content[: seal.start()]).hexdigest() != seal[1].decode():
            raise ValueError(f"it says layout version {version}, and does not match its own hash")
        # Whichever byte of layout 2 changes, either the version or the seal is still there.
        if version > VERSION:
            raise StateError(
                f"{where} has layout version {version}, and this release reads up to {VERSION}; "
                "upgrade Lightship"
            )
        if version == 1 and not seal:
            return Manifest(fields["step"], fields, {}, [], version=version)
        if not seal:
            raise ValueError(f"it says layout version {version}, and does not end in its own hash")
        files = {name: File(**file) for name, file in fields["files"].items()}
        bound, stages = fields["bound_to_ranks"], tuple(fields.get("stages", ()))
        return Manifest(fields["step"], fields["progress"], files, bound, stages)
    except StateError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise OSError(f"its {NAME} is damaged: {error}") from None


def check_sizes(directory: Directory, folder: str, manifest: Manifest) -> None:
    sizes = directory.sizes(folder)
    for name, file in manifest.files.items():
        if name not in sizes:
            raise OSError(f"its {name} is missing")
        if sizes[name] != file.size:
            raise OSError(f"its {name} has {sizes[name]} bytes, and was saved with {file.size}")


def check_hashes(
    directory: Directory, folder: str, manifest: Manifest, rank: int, ranks: int
) -> None:
    """Checks one rank's share of the files."""

    def check(name: str) -> None:
        digest = hashlib.sha256()
        with directory.open(folder, name) as stream:
            while block := stream.read(_BLOCK_BYTES):
                digest.update(block)
        if digest.hexdigest() != manifest.files[name].sha256:
            raise OSError(f"its {name} is damaged: it does not match its hash")

    by_size = sorted(manifest.files, key=manifest.files.__getitem__)
    _threads.in_parallel(check, by_size[rank::ranks])
