# Lightship for a whole cluster. Its pods wait for the Secret lightship-tokens: see docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: lightship
labels:
  - pairs:
      app.kubernetes.io/name: lightship
    includeTemplates: true
resources:
  - namespace.yaml
  - priority.yaml
  - rbac.yaml
  - lighthouse.yaml
  - sidecar.yaml
  - network-policy.yaml
images:
  - name: lightship
    newTag: 0.1.0
