"""The places for a test's checkpoints. `scripts/acceptance checkpoints` adds a real S3 server."""

import os
import uuid

import fsspec

S3 = ["s3"] if "TEST_S3_BUCKET" in os.environ else []


def new_url(kind, folder):
    """Its name has what a careless reader would take for a pattern or an escape."""
    root = {"disk": f"file://{folder}", "memory": "memory://test"}.get(kind)
    return f"{root or os.environ['TEST_S3_BUCKET']}/{uuid.uuid4().hex[:8]}/run [1] é%20"


class Place:
    def __init__(self, url):
        self.url = url
        self.fs, self.root = fsspec.core.url_to_fs(url)

    def names(self, folder=""):
        self.fs.invalidate_cache()
        path = f"{self.root}/{folder}".rstrip("/")
        if self.url.startswith("file"):
            return sorted(os.listdir(path))
        # SeaweedFS lists a folder for some minutes after its last file has gone.
        return sorted({file.removeprefix(path).split("/")[1] for file in self.fs.find(path)})

    def read(self, path):
        return self.fs.cat_file(f"{self.root}/{path}")

    def write(self, path, content):
        self.fs.pipe_file(f"{self.root}/{path}", bytes(content))

    def delete(self, path):
        self.fs.rm_file(f"{self.root}/{path}")

    def flip(self, path, offset=100, bits=1):
        content = bytearray(self.read(path))
        content[offset] ^= bits
        self.write(path, content)
