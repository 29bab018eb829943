apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: lightship
  namespace: lightship
  labels:
    app.kubernetes.io/name: lightship
    # By default, kube-prometheus-stack takes only objects that have its release's name here.
    release: kube-prometheus-stack
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: lightship
  podMetricsEndpoints:
    - port: http
      interval: 15s
      authorization:
        credentials:
          name: lightship-viewer
          key: token
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: lightship-metrics
  namespace: lightship
  labels:
    app.kubernetes.io/name: lightship
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels:
              lightship-monitor: "true"
      ports:
        - port: 29512
