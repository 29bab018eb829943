# Scraping and alerts for the Prometheus Operator, and a dashboard for Grafana. The sidecars wait for
# the Secret lightship-viewer: see docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - alerts.yaml
  - job-alerts.yaml
  - scraping.yaml
patches:
  - path: sidecar.yaml
    target: {kind: DaemonSet, name: sidecar}
configMapGenerator:
  - name: grafana-dashboard
    namespace: lightship
    files: [lightship.json]
    options:
      disableNameSuffixHash: true
      labels:
        grafana_dashboard: "1"
