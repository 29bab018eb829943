"""etcd, the API server, the controller manager, the scheduler and CoreDNS, as processes."""

import json
import secrets
import subprocess

from network import API_SERVICE, HOST, SERVICES
from waiting import wait_for

# The network namespace is new, so no port is taken.
API = f"https://{HOST}:6443"
ETCD = "http://127.0.0.1:2379"


class ControlPlane:
    def __init__(self, folder):
        folder.mkdir()
        self.kubeconfig = folder / "kubeconfig"
        self._folder = folder
        self._processes = []

    def start(self):
        self._write_credentials()
        self._start("etcd", "--data-dir=etcd", "--unsafe-no-fsync")
        self._start(
            "kube-apiserver",
            f"--etcd-servers={ETCD}",
            f"--advertise-address={HOST}",
            f"--service-cluster-ip-range={SERVICES}",
            "--authorization-mode=RBAC",
            "--token-auth-file=tokens.csv",
            "--tls-cert-file=tls.crt",
            "--tls-private-key-file=tls.key",
            "--service-account-key-file=tls.crt",
            "--service-account-signing-key-file=tls.key",
            f"--service-account-issuer={API}",
            "--kubelet-preferred-address-types=InternalIP",
        )
        ready = ["kubectl", f"--kubeconfig={self.kubeconfig}", "get", "--raw=/readyz"]
        wait_for(
            "the API server", lambda: not subprocess.run(ready, capture_output=True).returncode
        )
        alone = ["--kubeconfig=kubeconfig", "--leader-elect=false", "--secure-port=0"]
        self._start("kube-scheduler", *alone)
        self._start(
            "kube-controller-manager",
            *alone,
            "--root-ca-file=tls.crt",
            "--service-account-private-key-file=tls.key",
            "--flex-volume-plugin-dir=plugins",
        )
        (self._folder / "Corefile").write_text(
            "cluster.local {\n errors\n kubernetes {\n  kubeconfig kubeconfig test\n }\n}\n"
        )
        self._start("coredns")

    def stop(self):
        for process in self._processes:
            process.kill()
            process.wait()

    def _start(self, *command):
        with (self._folder / f"{command[0]}.log").open("w") as log:
            self._processes.append(
                subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)
            )

    def _write_credentials(self):
        """Kubernetes's own parts act as the administrator. Pods have only their Roles."""
        subprocess.run(
            "openssl req -x509 -newkey rsa:2048 -nodes -keyout tls.key -out tls.crt -subj /CN=test "
            f"-addext subjectAltName=IP:{HOST},IP:{API_SERVICE}".split(),
            cwd=self._folder,
            check=True,
            capture_output=True,
        )
        token = secrets.token_hex()
        (self._folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        server = {"server": API, "certificate-authority": str(self._folder / "tls.crt")}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "admin", "user": {"token": token}}],
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(config))
