# For Jobs in a cluster where nothing removes a dead Node: see docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: job.yaml
    target: {kind: Job}
