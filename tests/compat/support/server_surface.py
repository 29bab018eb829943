"""Reads what a running lighthouse and sidecar serve: HTTP, metrics, JSON and gRPC."""

import json
import re
import sys
from pathlib import Path

import grpc

from harness import OPTIONS, PATIENCE, Process, wait_until
from watching import fetch

# A server cannot list its routes, so these are the ones that are tried. Add each new route here.
ROUTES = [
    ("GET", "/", None),
    ("GET", "/index.html", None),
    ("GET", "/metrics", None),
    ("GET", "/api/view?job=compat&run_id=1&window=0&routine=true", None),
    ("POST", "/api/drain", {"job": "compat", "replica": "b"}),
    ("POST", "/api/evict", {"job": "compat", "replica": "c"}),
]
STANDARD_METHODS = [
    "grpc.health.v1.Health/Check",
    "grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
    "grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
]
# The values of these labels are data. Those of any other are words that queries rely on.
OPEN_LABELS = {"training_job", "run_id", "replica", "name", "le"}


def read(tree, deployment):
    flags = ["--health=127.0.0.1:0", "--log-format=json"]
    lighthouse = deployment.serve(tree, "lighthouse", "--store=memory:", *flags)
    sidecar = deployment.serve(tree, "sidecar", "--lighthouse", lighthouse.address, *flags)
    command = [sys.executable, Path(__file__).with_name("monitored_job.py")]
    variables = tree.environment(address=sidecar.address, job="compat", run_id=1, **OPTIONS)
    deployment.keep(Process(command, variables), "the job").wait_for_text("all have joined")
    wait_until(lambda: '"loss"' in json.dumps(lighthouse.ask("status")), "the job's metric")
    wait_until(
        lambda: any("cost_seconds" in e for e in lighthouse.history("heal")), "a heal's cost"
    )

    yield from _fields("lightship status --json", lighthouse.ask("status", "--job=compat"))
    yield from _fields("lightship events --json", lighthouse.ask("events"))
    log = [json.loads(line) for line in lighthouse.output.splitlines() if line.startswith("{")]
    yield from _fields("lighthouse --log-format json", log)
    for name, server in (("sidecar", sidecar), ("lighthouse", lighthouse)):
        health = re.search(r"127\.0\.0\.1:\d+", server.wait_for_text("health"))[0]
        yield from _methods(f"{name} --listen", server.address, tree)
        yield from _methods(f"{name} --health", health, tree)
        yield from _routes(name, server.url)


def _routes(server, url):
    for method, target, body in ROUTES:
        code, text = fetch(url + target, method, body)
        route = f"{server} {method} {target.partition('?')[0]}"
        if code != 200:
            continue
        yield f"{route}: is served"
        if target == "/metrics":
            yield from _metrics(server, text)
        elif text.startswith("{"):
            yield from _fields(route, [json.loads(text)])


def _metrics(server, text):
    for name, kind in re.findall(r"^# TYPE (\w+) (\w+)", text, re.M):
        yield f"{server} metric {name}: is a {kind}"
    for name, labels in re.findall(r"^(\w+)\{(.*)\} ", text, re.M):
        for label, value in re.findall(r'(\w+)="([^"]*)"', labels):
            shown = label if label in OPEN_LABELS else f'{label}="{value}"'
            yield f"{server} metric {name}: has the label {shown}"


def _fields(source, values, path=""):
    """The path and the type of everything in some JSON values."""
    for value in values:
        if isinstance(value, dict):
            for key, item in value.items():
                yield from _fields(source, [item], f"{path}.{key}")
        elif isinstance(value, list):
            yield from _fields(source, value, f"{path}[]")
        elif value is not None:
            kind = {bool: "boolean", str: "string"}.get(type(value), "number")
            yield f"{source} {path}: is a {kind}"


def _declared_methods(tree):
    for file in (tree.source / "proto").rglob("*.proto"):
        names = {}
        for keyword, name in re.findall(
            r"^ *(package|service|rpc) ([\w.]+)", file.read_text(), re.M
        ):
            names[keyword] = name
            if keyword == "rpc":
                yield "{package}.{service}/{rpc}".format(**names)


def _methods(port, address, tree):
    """Sends each method an empty message. Any answer but UNIMPLEMENTED shows that it is served."""
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        # Or the errors of a port that nobody listens on would count as answers.
        grpc.channel_ready_future(channel).result(timeout=PATIENCE)
        for method in [*STANDARD_METHODS, *_declared_methods(tree)]:
            call = channel.stream_stream(f"/{method}")(iter([b""]), timeout=PATIENCE)
            try:
                next(call, None)
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                    continue
                assert error.code() != grpc.StatusCode.DEADLINE_EXCEEDED, f"{method} hangs"
            call.cancel()
            yield f"{port} gRPC {method}: is served"
