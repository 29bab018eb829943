"""The PyTorch image and its sample, on CPUs, with the checkpoints on a volume of all nodes."""

import json
import re

import faults
from kubectl import apply, apply_changed
from training import Training

REPLICAS = 2
CONTAINER = "/spec/template/spec/containers/0"


def provide_volume(folder):
    """Every node sees this machine's folders, so one of them stands for shared storage."""
    folder.mkdir()
    folder.chmod(0o777)
    spec = {
        "accessModes": ["ReadWriteMany"],
        "capacity": {"storage": "10Gi"},
        "hostPath": {"path": str(folder)},
    }
    apply({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "v"}, "spec": spec})


def apply_sample(steps=None):
    changes = [
        {"op": "remove", "path": f"{CONTAINER}/resources/limits/nvidia.com~1gpu"},
        {"op": "add", "path": f"{CONTAINER}/args/-", "value": "--device=cpu"},
    ]
    if steps:
        changes.append({"op": "add", "path": f"{CONTAINER}/args/-", "value": f"--steps={steps}"})
    patch = {"target": {"kind": "Job"}, "patch": json.dumps(changes)}
    apply_changed("samples/pytorch", patches=[patch])


def test_a_new_job_resumes_at_the_step_where_one_was_deleted(cluster, installation, admit):
    cluster.slow_down()
    provide_volume(cluster.folder / "volume")
    installation.install()
    apply_sample()
    first = admit("transformer")

    with first.surviving(REPLICAS, replaced=1):
        faults.delete_a_trainer(first)

    first.delete()
    reached = first.step()
    assert reached > 0
    apply_sample(steps=reached + 20)
    second = Training("transformer", installation, cluster.logs)
    assert second.await_completion() == reached + 20
    assert re.findall(r"starts at step (\d+)", second.events())[0] == str(reached)
    second.assert_no_step_undone()
