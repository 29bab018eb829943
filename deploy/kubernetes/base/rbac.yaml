apiVersion: v1
kind: ServiceAccount
metadata:
  name: lighthouse
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: sidecar
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: lighthouse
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
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: lighthouse
subjects:
  - kind: ServiceAccount
    name: lighthouse
