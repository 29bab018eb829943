# Keep other workloads out of this namespace: its ConfigMaps hold the secrets of jobs' data
# connections.
apiVersion: v1
kind: Namespace
metadata:
  name: lightship
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
