# Admits this namespace's own pods, and namespaces labelled lightship-client=true. A node always
# reaches its own pods, so probes need no rule.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: lightship
  {{- include "lightship.metadata" . | nindent 2 }}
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
{{- if .Values.networkPolicy.hostNetwork }}
---
# To a network plugin such a trainer is its node, which no selector matches, and plugins disagree on
# whether an ipBlock does. So this admits any source to the lighthouses' port, where tokens are still
# checked. The sidecar needs no rule, since a node always reaches its own pods.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: lightship-host-network
  {{- include "lightship.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/component: lighthouse
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 29510
{{- end }}
