# A transformer in PyTorch, on two replicas of two GPUs each, with checkpoints on a shared volume.
# Its pods wait for the Secret transformer-token: see docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: training
resources:
  - ../namespace
  - checkpoints.yaml
  - job.yaml
images:
  - name: lightship-pytorch
    newTag: 0.1.0
