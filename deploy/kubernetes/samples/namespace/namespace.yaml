apiVersion: v1
kind: Namespace
metadata:
  name: training
  labels:
    lightship-client: "true"
    pod-security.kubernetes.io/enforce: restricted
