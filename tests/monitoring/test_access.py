"""Who may read and act, over gRPC and HTTP alike."""

import http.client
import json
import socket
import ssl
import urllib.parse

import pytest

from crowd import spares
from harness import BINARY
from readers import busy_readers
from watching import await_commit, eventually, fetch, program, run

OPERATOR = "o" * 32
DRAIN_A = {"job": "llm", "replica": "a"}


def test_tokens_show_the_same_over_grpc_and_http(site):
    key = site.write("key", "k" * 32)
    lighthouse = site.lighthouse(
        "--token-key-file", key, "--operator-token-file", site.write("operator", OPERATOR)
    )

    def token(*flags):
        return run(BINARY, "token", "--token-key-file", key, *flags).strip()

    own, viewer = token("--job", "llm"), token("--viewer")
    site.start(lighthouse, "a", token=own).wait_for("committed")
    site.start(lighthouse, "a", job="secret", token=token("--job", "secret")).wait_for("committed")
    site.start(lighthouse, "b", job="secret", token=viewer).wait(1)
    eventually(lambda: fetch(lighthouse.url + "metrics", token=viewer)[1], lambda t: "secret" in t)

    for given, shows_all in (own, False), (viewer, True), (OPERATOR, True):
        flags = ["--token-file", site.write("given", given)]
        answers = [lighthouse.cli(command, *flags) for command in ("status", "events")]
        answers += [fetch(lighthouse.url + p, token=given)[1] for p in ("metrics", "api/view")]
        for answer in answers:
            assert "llm" in answer
            assert ("secret" in answer) == shows_all

    flags = ["--job", "secret", "--token-file", site.write("given", own)]
    for command in "status", "events":
        assert "asks for a token" in lighthouse.cli(command, code=1)
        assert 'the token is for job "llm"' in lighthouse.cli(command, *flags, code=1)
    assert fetch(lighthouse.url + "api/view?job=secret", token=own)[0] == 403
    for wrong in None, own[:-2], "lsv1.x":
        for path in "metrics", "api/view":
            assert fetch(lighthouse.url + path, token=wrong)[0] == 401
    for wrong in None, own, viewer:
        assert fetch(lighthouse.url + "api/evict", "POST", DRAIN_A, token=wrong)[0] == 401
    assert fetch(lighthouse.url + "api/evict", "POST", DRAIN_A, token=OPERATOR)[0] == 200
    lighthouse.wait_for_text("a was evicted")


def test_an_open_lighthouse_refuses_other_sites_and_bad_input(site):
    lighthouse = site.lighthouse("--http-host", "Lighthouse.Example")
    (a,) = site.train(lighthouse, "a")
    evict = lighthouse.url + "api/evict"
    for headers in (
        {"Origin": "http://other.test"},
        {"Sec-Fetch-Site": "same-site"},
        {"Content-Type": "text/plain"},
        {"Host": "other.test", "Origin": "http://other.test", "Sec-Fetch-Site": "same-origin"},
    ):
        assert fetch(evict, "POST", DRAIN_A, headers)[0] == 403
    for host, code in {"other.test": 403, "lighthouse.example:1": 200, "[::1]:1": 200}.items():
        assert fetch(lighthouse.url + "api/view", headers={"Host": host})[0] == code
    assert fetch(evict + "?job=llm&replica=a")[0] == 404
    assert fetch(evict, "OPTIONS")[0] == 501
    for body, code in ({}, 400), ([1], 400), ("x" * 5000, 413), (DRAIN_A | {"replica": "z"}, 404):
        # A leader of a moment's standing does not yet trust that a replica is not there.
        assert eventually(lambda b=body: fetch(evict, "POST", b)[0], (503).__ne__) == code
    for path, code in {"api/view?window=9": 400, "api/view?job=%ff%00": 400, "../x": 404}.items():
        assert fetch(lighthouse.url + path)[0] == code
    await_commit(a)
    assert not a.events("aborted")


def test_http_beyond_loopback_needs_credentials():
    common = ["--listen", "127.0.0.1:0", "--http", "0.0.0.0:0"]
    assert "--insecure" in run(BINARY, "lighthouse", "--store", "memory:", *common, code=1)
    refusal = run(BINARY, "sidecar", "--lighthouse", "unix:/nonexistent", *common, code=1)
    assert "--http-token-file" in refusal


def test_a_port_that_was_asked_for_must_be_free(lighthouse):
    command = ["lighthouse", "--listen", "127.0.0.1:0", "--store", "memory:"]
    assert "--http: cannot listen" in run(BINARY, *command, "--http", lighthouse.url, code=1)


def test_lighthouses_on_one_machine_do_not_fight_over_the_default_port(site):
    both = [site.serve("lighthouse", "--listen", "127.0.0.1:0", "--store", "memory:") for _ in "ab"]
    assert len({server.url for server in both}) == 2
    assert [fetch(server.url)[0] for server in both] == [200, 200]


def test_a_sidecars_token(site, lighthouse):
    sidecar = site.serve(
        *["sidecar", "--lighthouse", lighthouse.address, "--listen", "127.0.0.1:0"],
        *["--http", "127.0.0.1:0", "--http-token-file", site.write("token", "word\n")],
    )
    assert fetch(sidecar.url + "metrics", token="other")[0] == 401
    assert "lightship_sidecar_ranks 0" in fetch(sidecar.url + "metrics", token="word")[1]


def test_tls_and_client_certificates_hold_for_http_too(site):
    def certificate(name):
        cert, key = site.folder / f"{name}.crt", site.folder / f"{name}.key"
        run(
            *["openssl", "req", "-x509", "-nodes", "-newkey", "ec", "-subj", f"/CN={name}"],
            *["-pkeyopt", "ec_paramgen_curve:P-256", "-addext", "subjectAltName=IP:127.0.0.1"],
            *["-keyout", key, "-out", cert],
        )
        return cert, key

    cert, key = certificate("trusted")
    own = ["--tls-cert", cert, "--tls-key", key]
    lighthouse = site.lighthouse(*own, "--tls-client-ca", cert)
    assert lighthouse.cli("status", "--tls-ca", cert, *own) == "no jobs\n"
    for identity, code in ((cert, key), 200), (certificate("stranger"), 403), (None, 403):
        context = ssl.create_default_context(cafile=cert)
        if identity:
            context.load_cert_chain(*identity)
        assert fetch(lighthouse.url + "metrics", tls=context)[0] == code
    with pytest.raises((OSError, http.client.HTTPException)):
        fetch(lighthouse.url.replace("https", "http"))

    certificate("trusted")  # A renewal, in the same files.
    context = ssl.create_default_context(cafile=cert)
    context.load_cert_chain(cert, key)

    def scrape():
        try:
            return fetch(lighthouse.url + "metrics", tls=context)[0]
        except OSError as error:
            return error

    eventually(scrape, lambda code: code == 200)


def test_an_action_can_be_kept_to_one_run(site, lighthouse):
    for run_id in "", "second":
        site.start(lighthouse, "a", run_id=run_id).wait_for("committed")
    for run_id in "", "second":
        body = DRAIN_A | {"run_id": run_id}
        # The second would find nobody if the first had taken both.
        assert fetch(lighthouse.url + "api/evict", "POST", body)[0] == 200


def test_grpcurl_needs_no_proto_files(site, lighthouse):
    def grpcurl(*words, data=None):
        flags = ["-d", json.dumps(data)] if data else []
        return run(program("grpcurl"), "-plaintext", *flags, lighthouse.address, *words)

    assert {"lightship.v1.OperatorService", "grpc.health.v1.Health"} < set(grpcurl("list").split())
    assert "rpc ListEvents" in grpcurl("describe", "lightship.v1.StatusService")
    leading = {"service": "lightship.v1.LighthouseService"}
    assert '"SERVING"' in grpcurl("grpc.health.v1.Health/Check", data=leading)
    (a,) = site.train(lighthouse, "a")
    eventually(lambda: grpcurl("lightship.v1.StatusService/GetStatus"), lambda t: "TRAINING" in t)
    grpcurl("lightship.v1.OperatorService/Drain", data={"selector": DRAIN_A})
    a.wait_for("left", outcome="drained")


def test_busy_and_stuck_readers_stop_neither_commits_nor_each_other(site, lighthouse):
    (a,) = site.train(lighthouse, "a", max_replicas=1)
    where = urllib.parse.urlsplit(lighthouse.url)
    with spares(lighthouse.address, 1000, max_replicas=1):
        eventually(lambda: lighthouse.metric('lightship_replicas{training_job="llm"') == 1001)
        stuck = [socket.create_connection((where.hostname, where.port)) for _ in range(40)]
        for index, connection in enumerate(stuck):
            # Half never finish asking, and half never read the answer.
            connection.sendall(b"GET /api/view HTTP/1.1\r\n" + b"\r\n" * (index % 2))
        with busy_readers(lighthouse) as answers:
            eventually(lambda: min(answers.values()) >= 10)
            await_commit(a)
        for connection in stuck:
            connection.close()
        assert not a.events("aborted")
        assert lighthouse.metric("lightship_monitor_dropped_total") == 0
