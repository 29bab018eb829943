# Admits this namespace's own pods, and namespaces labelled lightship-client=true. A node always
# reaches its own pods, so probes need no rule.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: lightship
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
        - namespaceSelector:
            matchLabels:
              lightship-client: "true"
      ports:
        - port: 29510
        - port: 29511
