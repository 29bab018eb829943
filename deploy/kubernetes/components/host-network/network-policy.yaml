# To a network plugin such a trainer is its node, which no selector matches, and plugins disagree on
# whether an ipBlock does. So this admits any source to the lighthouses' port, where tokens are still
# checked. The sidecar needs no rule, since a node always reaches its own pods.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: lightship-host-network
  namespace: lightship
  labels:
    app.kubernetes.io/name: lightship
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/component: lighthouse
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 29510
