"""The TLS overlay, with certificates that name only the Services, as docs/kubernetes.md asks."""

import faults
from kubectl import kubectl, run

REPLICAS = 3


def make_certificate(folder, name, *flags):
    key = ["-newkey", "rsa:2048", "-nodes", "-keyout", folder / f"{name}.key"]
    run(
        "openssl", "req", "-x509", *key, "-out", folder / f"{name}.crt", f"-subj=/CN={name}", *flags
    )


def make_secret(namespace, name, files):
    sources = [f"--from-file={key}={path}" for key, path in files.items()]
    kubectl("-n", namespace, "create", "secret", "generic", name, *sources)


def test_trainers_follow_a_new_leader_to_its_pods_address(cluster, installation, admit, tmp_path):
    cluster.slow_down()
    installation.install("overlays/tls")
    make_certificate(tmp_path, "ca", "-addext=keyUsage=keyCertSign")
    authority = {"ca.crt": tmp_path / "ca.crt"}
    for name in ("lighthouse", "sidecar"):
        make_certificate(
            tmp_path,
            name,
            f"-CA={tmp_path}/ca.crt",
            f"-CAkey={tmp_path}/ca.key",
            f"-addext=subjectAltName=DNS:{name}.lightship.svc",
            "-addext=basicConstraints=CA:FALSE",
        )
        own = {"tls.crt": tmp_path / f"{name}.crt", "tls.key": tmp_path / f"{name}.key"}
        make_secret("lightship", f"{name}-tls", own | authority)
    installation.trust(authority["ca.crt"])
    kubectl("apply", "--kustomize", "deploy/kubernetes/samples/job-tls")
    make_secret("training", "lightship-ca", authority)
    training = admit("fashion-mnist")

    with training.surviving(REPLICAS, replaced=0):
        faults.delete_the_leader(installation)

    address = ["--address=lighthouse.lightship.svc", "--tls-ca=/etc/lightship/tls/ca.crt"]
    assert "job fashion-mnist" in installation.operate("status", *address)
