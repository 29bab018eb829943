# Admits the sidecars, and namespaces labelled lightship-client=true. A node always reaches its own
# pods, so probes need no rule.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: lightship
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/component: sidecar
        - namespaceSelector:
            matchLabels:
              lightship-client: "true"
      ports:
        - port: 29510
        - port: 29511
