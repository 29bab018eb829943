"""Commands against the cluster that KUBECONFIG names."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

from waiting import PATIENCE

ROOT = Path(__file__).parents[3]


def run(*command, stdin=""):
    """Runs a command at the root of the checkout, and returns its output. It must succeed."""
    done = subprocess.run(
        command, input=stdin, cwd=ROOT, capture_output=True, text=True, timeout=2 * PATIENCE
    )
    assert done.returncode == 0, f"{command} failed:\n{done.stdout}{done.stderr}"
    return done.stdout


def kubectl(*arguments, stdin=""):
    return run("kubectl", *arguments, stdin=stdin)


def get(*arguments):
    return json.loads(kubectl("get", "--output=json", *arguments))


def apply(*objects):
    items = {"apiVersion": "v1", "kind": "List", "items": objects}
    kubectl("apply", "--filename=-", stdin=json.dumps(items))


def apply_changed(folder, components=(), **changes):
    """Applies a folder of deploy/kubernetes through a kustomization with these further fields."""
    with tempfile.TemporaryDirectory() as own:
        manifests = os.path.relpath(ROOT / "deploy/kubernetes", own)
        changes["resources"] = [f"{manifests}/{folder}"]
        changes["components"] = [f"{manifests}/components/{name}" for name in components]
        Path(own, "kustomization.yaml").write_text(json.dumps(changes))
        kubectl("apply", "--kustomize", own)


def pods(namespace, selector):
    return get("pods", f"--namespace={namespace}", f"--selector={selector}")["items"]


def name_of(resource):
    return resource["metadata"]["name"]


def node_of(pod):
    return pod["spec"].get("nodeName")


def conditions(resource):
    """The types of the conditions that hold."""
    return {c["type"] for c in resource["status"].get("conditions", []) if c["status"] == "True"}
