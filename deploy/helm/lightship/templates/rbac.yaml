apiVersion: v1
kind: ServiceAccount
metadata:
  name: lighthouse
  {{- include "lightship.metadata" . | nindent 2 }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: sidecar
  {{- include "lightship.metadata" . | nindent 2 }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: lighthouse
  {{- include "lightship.metadata" . | nindent 2 }}
rules:
  # The store keeps one ConfigMap for each job, and one that lists the standbys.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, create, update, delete]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [lightship.leader]
    verbs: [get, update]
  # RBAC cannot limit creation by name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: lighthouse
  {{- include "lightship.metadata" . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: lighthouse
subjects:
  - kind: ServiceAccount
    name: lighthouse
    namespace: {{ .Release.Namespace | quote }}
