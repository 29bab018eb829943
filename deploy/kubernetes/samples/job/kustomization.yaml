# Fashion-MNIST on three replicas. Its pods wait for the Secret fashion-mnist-token: see
# docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: training
resources:
  - ../namespace
  - job.yaml
images:
  - name: lightship-example
    newTag: 0.1.0
