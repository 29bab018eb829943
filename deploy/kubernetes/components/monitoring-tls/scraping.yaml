# Lighthouses and sidecars have different names in their certificates, so each kind gets an endpoint.
- op: replace
  path: /spec/podMetricsEndpoints
  value:
    - port: http
      interval: 15s
      authorization:
        credentials: {name: lightship-viewer, key: token}
      scheme: https
      tlsConfig:
        serverName: lighthouse.lightship.svc
        ca:
          secret: {name: lighthouse-tls, key: ca.crt}
      relabelings:
        - action: keep
          sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
          regex: lighthouse
    - port: http
      interval: 15s
      authorization:
        credentials: {name: lightship-viewer, key: token}
      scheme: https
      tlsConfig:
        serverName: sidecar.lightship.svc
        ca:
          secret: {name: sidecar-tls, key: ca.crt}
      relabelings:
        - action: keep
          sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
          regex: sidecar
