"""Lightship's control plane in the namespace `lightship`, however it was installed."""

import base64
import functools
import secrets
import ssl
import urllib.request

from kubectl import get, kubectl, pods
from waiting import PATIENCE, wait_for

NAMESPACE = "lightship"
WORKLOADS = ("deployment/lighthouse", "daemonset/sidecar")


class Installation:
    def __init__(self):
        self._lighthouses = []
        self._tls = None

    def install(self, folder="base"):
        """Installs with kustomize."""
        kubectl("apply", "--kustomize", f"deploy/kubernetes/{folder}")
        keys = [
            f"--from-literal={k}={secrets.token_hex()}" for k in ("token-key", "operator-token")
        ]
        kubectl("-n", NAMESPACE, "create", "secret", "generic", "lightship-tokens", *keys)

    def trust(self, authority):
        """Reads metrics over TLS from now on, by addresses that no certificate names."""
        self._tls = ssl.create_default_context(cafile=authority)
        self._tls.check_hostname = False

    def pods(self, component):
        return pods(NAMESPACE, f"app.kubernetes.io/component={component}")

    def await_rollout(self):
        for workload in WORKLOADS:
            kubectl("-n", NAMESPACE, "rollout", "status", workload, f"--timeout={PATIENCE}s")

    def await_image(self, image):
        """Waits for an upgrade, until the last old pod has gone."""
        self.await_rollout()

        def images():
            running = self.pods("lighthouse") + self.pods("sidecar")
            return {pod["spec"]["containers"][0]["image"] for pod in running}

        wait_for(f"every pod to have {image}", lambda: images() == {image})

    def leader(self):
        """The pod that leads."""
        return wait_for("a leader", self._ask)[0]

    def metrics(self):
        """The lines of the leader's /metrics."""
        return wait_for("a leader", self._ask)[1]

    def lightship(self, *arguments):
        """Runs the program in a lighthouse's pod."""
        return kubectl("-n", NAMESPACE, "exec", WORKLOADS[0], "--", "lightship", *arguments)

    def operate(self, *arguments):
        return self.lightship(*arguments, "--token-file=/etc/lightship/tokens/operator-token")

    def give_token(self, namespace, job):
        key = "--token-key-file=/etc/lightship/tokens/token-key"
        token = self.lightship("token", f"--job={job}", key)
        secret = ["secret", "generic", f"{job}-token", "--from-file=token=/dev/stdin"]
        kubectl("-n", namespace, "create", *secret, stdin=token)

    @functools.cached_property
    def _token(self):
        secret = get("-n", NAMESPACE, "secret", "lightship-tokens")
        return base64.b64decode(secret["data"]["operator-token"]).decode().strip()

    def _ask(self):
        scheme = "https" if self._tls else "http"
        no_proxy = urllib.request.ProxyHandler({})
        client = urllib.request.build_opener(
            no_proxy, urllib.request.HTTPSHandler(context=self._tls)
        )
        for pod in self._lighthouses:
            request = urllib.request.Request(
                f"{scheme}://{pod['status']['podIP']}:29512/metrics",
                headers={"Authorization": f"Bearer {self._token}"},
            )
            try:
                with client.open(request, timeout=3) as answer:
                    lines = answer.read().decode().splitlines()
            except OSError:
                continue
            if "lightship_leader 1" in lines:
                return pod, lines
        self._lighthouses = [p for p in self.pods("lighthouse") if "podIP" in p["status"]]
        return None
