"""Usage: s3_server.py WEED COMMAND...

Runs a command beside a real S3 server on loopback. WEED is SeaweedFS's program. The command gets
the endpoint and the credentials in the usual variables, and the URL of a bucket in TEST_S3_BUCKET.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

KEY, SECRET = "test-key", "test-secret"


def _free_ports(count):
    """SeaweedFS cannot bind port 0, since its parts find one another by number."""
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


def _make_bucket(server, log):
    import fsspec

    deadline = time.monotonic() + 120
    while True:
        try:
            filesystem = fsspec.filesystem("s3", skip_instance_cache=True)
            filesystem.makedirs("bucket", exist_ok=True)
            return filesystem.pipe_file("bucket/ready", b"ready")
        except ImportError:
            raise
        except Exception as error:
            if server.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"the S3 server did not start: {error}\n{log.read_text()[-3000:]}")
            time.sleep(0.2)


def main(weed, *command):
    parts = [f"{part}.port" for part in ("master", "volume", "filer", "s3")]
    flags = [*parts, *(f"{part}.grpc" for part in parts)]
    ports = dict(zip(flags, _free_ports(len(flags)), strict=True))
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{ports['s3.port']}",
        FSSPEC_S3_ENDPOINT_URL=f"http://127.0.0.1:{ports['s3.port']}",
        AWS_ACCESS_KEY_ID=KEY,
        AWS_SECRET_ACCESS_KEY=SECRET,
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        NO_PROXY="127.0.0.1",
        no_proxy="127.0.0.1",
        TEST_S3_BUCKET="s3://bucket",
    )
    with tempfile.TemporaryDirectory() as folder:
        identity = {
            "name": "test",
            "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
            "actions": ["Admin", "Read", "Write", "List"],
        }
        config, log = Path(folder, "s3.json"), Path(folder, "log")
        config.write_text(json.dumps({"identities": [identity]}))
        settings = {
            **ports,
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "volume.max": 64,
            "filer.localSocket": f"{folder}/filer.sock",
            "s3": "true",
            "s3.config": config,
            "s3.localSocket": f"{folder}/s3.sock",
            "s3.port.iceberg": 0,
        }
        arguments = [weed, f"-logdir={folder}", "server"]
        arguments += [f"-{name}={value}" for name, value in settings.items()]
        with log.open("w") as output:
            server = subprocess.Popen(arguments, stdout=output, stderr=output, cwd=folder)
        try:
            _make_bucket(server, log)
            return subprocess.call(command)
        finally:
            server.kill()
            server.wait()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
