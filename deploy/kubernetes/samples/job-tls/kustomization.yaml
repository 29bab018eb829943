# The sample job, for an installation with TLS. The Secret lightship-ca holds ca.crt.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../job
patches:
  - path: trust.yaml
