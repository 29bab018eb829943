# Alerts for the Prometheus Operator. Lightship exports no metrics, so they rest on
# kube-state-metrics.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - alerts.yaml
