# A Job with a podFailurePolicy replaces a pod only once it has ended, which a dead node never
# reports. Without one, the Job replaces a pod as soon as it is deleted.
- op: remove
  path: /spec/podFailurePolicy
# Drains and evictions now count as failures.
- op: replace
  path: /spec/backoffLimitPerIndex
  value: 100
# By default a lost node's pods are deleted only after 300 s.
- op: add
  path: /spec/template/spec/tolerations/-
  value: {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
- op: add
  path: /spec/template/spec/tolerations/-
  value: {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
