# For trainers with hostNetwork, as RDMA often needs.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - network-policy.yaml
