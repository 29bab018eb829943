# With these values the chart renders what deploy/kubernetes/base does, and a Secret of tokens.
# docs/kubernetes.md is the manual.

image:
  repository: lightship
  # By default the chart's appVersion.
  tag: ""
  # The names of Secrets for a private registry.
  pullSecrets: []

tokens:
  # Makes the Secret lightship-tokens once, and keeps it through upgrades. Turn this off and make the
  # Secret yourself if the chart is rendered away from the cluster, as by Argo CD: each rendering
  # would otherwise bring new keys.
  generate: true

lighthouse:
  # A leader, and the rest are standbys.
  replicas: 2
  # An existing class to use. By default the chart makes one, NAMESPACE-lighthouse.
  priorityClassName: ""
  # There is no CPU limit, because throttling would delay every step of every job.
  resources:
    requests:
      cpu: 500m
      memory: 256Mi
    limits:
      memory: 2Gi
  nodeSelector:
    kubernetes.io/os: linux
  # By default the lighthouse of a lost node would be replaced only after 300 s.
  tolerations:
    - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
    - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
  # More flags, such as --keep-finished=24h.
  extraArgs: []

sidecar:
  # An existing class to use. By default the chart makes one, NAMESPACE-sidecar.
  priorityClassName: ""
  resources:
    requests:
      cpu: 100m
      memory: 64Mi
    limits:
      memory: 512Mi
  # Add the label of your training nodes to keep sidecars off all others.
  nodeSelector:
    kubernetes.io/os: linux
  # Accelerator nodes are often tainted.
  tolerations:
    - {operator: Exists, effect: NoSchedule}
  extraArgs: []

networkPolicy:
  # Admits trainers that have hostNetwork, by opening the lighthouses' port to any source.
  hostNetwork: false

tls:
  # Needs the Secrets lighthouse-tls and sidecar-tls, each with tls.crt, tls.key and ca.crt.
  enabled: false
  certManager:
    # Has cert-manager make and renew those two.
    enabled: false
    # An issuer that fills in ca.crt, such as {kind: ClusterIssuer, name: internal}. By default the
    # chart has an authority made for this installation.
    issuerRef: {}

monitoring:
  # For the Prometheus Operator and Grafana. The sidecars then wait for the Secret lightship-viewer.
  enabled: false
  # By default, kube-prometheus-stack takes only objects that have its release's name here.
  labels:
    release: kube-prometheus-stack
