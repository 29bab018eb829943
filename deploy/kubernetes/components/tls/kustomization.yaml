# TLS from trainers to sidecars and lighthouses, and between those. Each needs a Secret with
# tls.crt, tls.key and ca.crt: see docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: lighthouse.yaml
    target: {kind: Deployment, name: lighthouse}
  - path: sidecar.yaml
    target: {kind: DaemonSet, name: sidecar}
