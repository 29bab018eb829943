"""A real Prometheus, promtool, and the rules and dashboard in deploy/."""

import json
import re
import socket
import urllib.parse

from harness import ROOT, Process
from watching import direct, eventually, fetch, program, run

COMPONENT = ROOT / "deploy/kubernetes/components/monitoring"
ODD_NAME = 'c"\\\n}'
ODD_METRIC = 'val "ü"'


def rules(site, name):
    return site.write(name, (COMPONENT / name).read_text().split("\nspec:\n")[1])


class Prometheus:
    def __init__(self, site, servers):
        targets = [urllib.parse.urlsplit(server.url).netloc for server in servers]
        config = {
            "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
            "rule_files": [str(rules(site, "job-alerts.yaml"))],
            "scrape_configs": [{"job_name": "all", "static_configs": [{"targets": targets}]}],
        }
        # It does not say which port 0 became. While this socket is bound, nobody else is given it.
        with socket.socket() as reserved:
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.bind(("127.0.0.1", 0))
            self.address = f"127.0.0.1:{reserved.getsockname()[1]}"
            command = [
                program("prometheus"),
                f"--config.file={site.write('prometheus.yaml', json.dumps(config))}",
                f"--storage.tsdb.path={site.folder}/data",
                f"--web.listen-address={self.address}",
            ]
            site.keep(Process(command, direct())).wait_for_text("ready to receive web requests")

    def query(self, expression):
        query = urllib.parse.urlencode({"query": expression})
        code, text = fetch(f"http://{self.address}/api/v1/query?{query}")
        assert code == 200, text
        return json.loads(text)["data"]["result"]

    def expect(self, expression, value):
        eventually(lambda: [float(r["value"][1]) for r in self.query(expression)], [value].__eq__)


def test_counts_agree_with_the_trainers_through_kills(site, lighthouse):
    sidecar = site.serve(
        *["sidecar", "--lighthouse", lighthouse.address],
        *["--listen", "127.0.0.1:0", "--http", "127.0.0.1:0"],
    )
    prometheus = Prometheus(site, [lighthouse, sidecar])
    (a,) = site.train(sidecar, "a")
    kills = 3
    for _ in range(kills):
        victim = site.start(sidecar, "b")
        victim.wait_for("committed")
        prometheus.expect("lightship_quorum_size", 2)
        victim.kill()
        prometheus.expect("lightship_quorum_size", 1)
    site.start(sidecar, ODD_NAME).wait_for("committed")
    site.cue(a, "record once")
    prometheus.expect(f"lightship_recorded{{name={json.dumps(ODD_METRIC)}}}", 0.25)
    site.cue(a, "veto")
    a.wait_for("aborted", lambda event: "NaN" in event["why"])
    site.pause(a, "computing")

    commits, aborts = len(a.events("committed")), len(a.events("aborted"))
    assert aborts == kills + 1
    for expression, value in {
        "sum(up)": 2,
        'lightship_commits_total{training_job="llm"}': commits,
        "lightship_step": commits,
        'count(lightship_recorded{name="loss"} > 0 < 2.3)': 1,
        "lightship_step_seconds_count": commits - 1,
        "sum(lightship_aborts_total)": aborts,
        'lightship_aborts_total{cause="lost"}': kills,
        'lightship_aborts_total{cause="veto"}': 1,
        "lightship_replica_losses_total": kills,
        "lightship_heals_total": kills + 1,
        'lightship_replicas{role="lost"}': 1,
        f"count(lightship_vote_lateness_seconds{{replica={json.dumps(ODD_NAME)}}})": 1,
        "sum(lightship_lost_seconds_total) > bool 0": 1,
        "count(lightship_goodput_ratio > 0 < 1)": 1,
        'lightship_store_request_seconds_count{operation="write"} > bool 10': 1,
        "lightship_sidecar_ranks": 2,
        "lightship_sidecar_connected": 1,
        "lightship_sidecar_departures_total": kills,
        f"lightship_sidecar_reports_total > bool {commits}": 1,
        'ALERTS{alertname="LightshipJobStalled",alertstate="pending"}': 1,
    }.items():
        prometheus.expect(expression, value)

    exported = ""
    for server in lighthouse, sidecar:
        text = fetch(server.url + "metrics")[1]
        run(program("promtool"), "check", "metrics", stdin=text)
        exported += text
    names = set(re.findall(r"^lightship_\w+", exported, re.M))
    # This has a sample only while a replica is slow.
    names |= set(re.findall(r"^# TYPE (lightship_slowdown_ratio) ", exported, re.M))
    assert set(re.findall(r"lightship_\w+", (COMPONENT / "job-alerts.yaml").read_text())) <= names
    manual = (ROOT / "docs/monitoring.md").read_text()
    for family in re.findall(r"^# TYPE lightship_(\w+)", exported, re.M):
        assert f"`{family}" in manual
    for panel in json.loads((COMPONENT / "lightship.json").read_text())["panels"]:
        expression = panel["targets"][0]["expr"]
        assert prometheus.query(expression.replace("$job", ".*").replace("$__rate_interval", "1m"))


def test_promtool_accepts_the_rules_and_each_alert_fires(site):
    files = [rules(site, name) for name in ("alerts.yaml", "job-alerts.yaml")]
    run(program("promtool"), "check", "rules", *files)

    writes = 'lightship_store_request_seconds_bucket{operation="write",le="%s"}'
    # For each series: a value each minute when all is well, and when nothing is.
    series = {
        "lightship_stalled": ("0x40", "1x40"),
        "lightship_failed": ("0x40", "1x40"),
        "lightship_rollbacks_total": ("1x40", "0x35 1x5"),
        'lightship_aborts_total{cause="audit"}': ("1x40", "0x35 1x5"),
        'lightship_lost_seconds_total{cause="lost"}': ("0+1x40", "0+20x40"),
        'lightship_slowdown_ratio{replica="b"}': ("3x40", "3x40"),
        "lightship_slow_cost_ratio": ("0x40", "0.6x40"),
        "lightship_leader": ("1x40", "0x40"),
        "lightship_store_up": ("1x40", "0x40"),
        writes % "0.1": ("0+10x40", "0x40"),
        writes % "1": ("0+10x40", "0+10x40"),
        writes % "+Inf": ("0+10x40", "0+10x40"),
        "lightship_sidecar_connected": ("1x40", "0x40"),
        "lightship_sidecar_ranks": ("8x40", "8x40"),
    }
    alerts = files[1].read_text().count("- alert:")
    firing = 'count(ALERTS{alertstate="firing"}) or vector(0)'
    tests = [
        {
            "interval": "1m",
            "input_series": [{"series": name, "values": v[bad]} for name, v in series.items()],
            "promql_expr_test": [
                {"expr": firing, "eval_time": "40m", "exp_samples": [{"value": alerts * bad}]}
            ],
        }
        for bad in (0, 1)
    ]
    plan = site.write("plan.yaml", json.dumps({"rule_files": [str(files[1])], "tests": tests}))
    run(program("promtool"), "test", "rules", plan)
