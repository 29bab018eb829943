# Two replicas that each span two pods, as a JobSet, of release 0.9 or later. Its pods wait for the
# Secret sharded-token: see docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: training
resources:
  - ../namespace
  - jobset.yaml
images:
  - name: lightship-example
    newTag: 0.1.0
