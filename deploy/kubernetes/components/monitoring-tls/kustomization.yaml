# Makes Prometheus scrape over TLS. List it after the components tls and monitoring.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: scraping.yaml
    target: {kind: PodMonitor, name: lightship}
