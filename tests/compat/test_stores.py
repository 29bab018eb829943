"""A lighthouse opens a release's records in each kind of store, laid out as docs/formats.md says.

fixtures/store-v1 is a released file store. Its last leader had term 3, and its one job is run 1 of
plain.py, whose last replica died at step 36, in epoch 4. A finished job's record would expire.
"""

import atexit
import base64
import contextlib
import os
import secrets
import shutil
import socket
import ssl
from pathlib import Path

import pytest

from harness import Process, wait_until
from tree import COMPAT, output_of
from watching import fetch

SAMPLE = COMPAT / "fixtures/store-v1"
RECORDS = {file.stem: file.read_bytes() for file in SAMPLE.glob("*.record")}
SERVERS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lightship/kubernetes"


def start(deployment, name, *flags):
    """Starts another project's server. Without it the test is skipped, but not in CI."""
    path = shutil.which(name, path=f"{SERVERS}/bin:{os.environ['PATH']}")
    if not path:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"{name} is missing; see scripts/test-servers --help")
    return deployment.keep(Process([path, *flags], env={}), name)


def free_port():
    """Neither etcd nor the API server can be told to pick one.

    A socket stays bound to the port without listening. That keeps it from being handed to anyone
    else, and still lets a server with SO_REUSEADDR listen on it.
    """
    holder = socket.socket()
    atexit.register(holder.close)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


def encoded(data):
    return base64.b64encode(data).decode()


def start_etcd(deployment):
    address, peer = f"127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
    etcd = start(
        deployment,
        "etcd",
        f"--data-dir={deployment.folder}/etcd",
        f"--listen-client-urls=http://{address}",
        f"--advertise-client-urls=http://{address}",
        f"--listen-peer-urls={peer}",
        f"--initial-advertise-peer-urls={peer}",
        f"--initial-cluster=default={peer}",
    )
    etcd.wait_for_text("ready to serve client requests")
    return address


def post(url, body, **access):
    """Tries again until the server, which may still be starting, accepts the request."""

    def accepted():
        with contextlib.suppress(ConnectionError):
            return fetch(url, "POST", body, **access)[0] in (200, 201)
        return False

    wait_until(accepted, f"{url} to accept a record")


def in_files(deployment):
    return f"file:{shutil.copytree(SAMPLE, deployment.folder / 'store')}"


def in_etcd(deployment):
    address = start_etcd(deployment)
    for key, record in RECORDS.items():
        body = {"key": encoded(f"/lightship/{key}".encode()), "value": encoded(record)}
        post(f"http://{address}/v3/kv/put", body)
    return f"etcd:{address}"


def start_api_server(deployment, token):
    """Also makes the deployment's folder look like a pod's service account."""
    folder, port = deployment.folder, free_port()
    cert, key = folder / "ca.crt", folder / "key"
    request = "req -x509 -nodes -newkey rsa:2048 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    output_of("openssl", *request.split(), "-keyout", key, "-out", cert)
    (folder / "token").write_text(token)
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    start(
        deployment,
        "kube-apiserver",
        f"--etcd-servers=http://{start_etcd(deployment)}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        f"--secure-port={port}",
        "--endpoint-reconciler-type=none",
        f"--token-auth-file={folder}/tokens.csv",
        f"--tls-cert-file={cert}",
        f"--tls-private-key-file={key}",
        f"--service-account-key-file={cert}",
        f"--service-account-signing-key-file={key}",
        "--service-account-issuer=test",
    ).wait_for_text("Serving securely")
    return f"127.0.0.1:{port}"


def in_kubernetes(deployment):
    token = secrets.token_hex()
    address = start_api_server(deployment, token)
    tls = ssl.create_default_context(cafile=deployment.folder / "ca.crt")
    for key, record in RECORDS.items():
        value = encoded(record.partition(b"\n")[2])
        body = {
            "metadata": {"name": f"lightship.{key}", "labels": {"lightship-store": "lightship"}}
        }
        if key == "leader":
            path = "apis/coordination.k8s.io/v1/namespaces/default/leases"
            body["metadata"]["annotations"] = {"lightship-record": value}
        else:
            path = "api/v1/namespaces/default/configmaps"
            body["binaryData"] = {"record": value}
        post(f"https://{address}/{path}", body, token=token, tls=tls)
    return f"kubernetes:default?server={address}&account={deployment.folder}"


@pytest.mark.parametrize("fill", [in_files, in_etcd, in_kubernetes])
def test_a_released_store_opens(today, deployment, fill):
    lighthouse = deployment.serve(today, "lighthouse", f"--store={fill(deployment)}")
    assert lighthouse.wait_for_text("leading, in term").split()[-1] == "4"
    options = {"steps": 2, "run_id": 1, "restart_grace": 1}
    assert deployment.train(today, "plain.py", "c", lighthouse.address, **options).wait().steps()
    (takeover,) = wait_until(lambda: lighthouse.history("failover"), "the job to be taken over")
    assert (takeover["step"], takeover["epoch"]) == ("36", "4")
