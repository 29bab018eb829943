{{- if .Values.monitoring.enabled }}
{{- /* The folder monitoring is a link to the kustomize component, so that each rule is written once. */}}
{{- $namespace := printf "namespace=%q" .Release.Namespace }}
{{- range list "alerts.yaml" "job-alerts.yaml" }}
{{- $text := $.Files.Get (print "monitoring/" .) | required "the chart's folder monitoring is missing; use a checkout with symbolic links" }}
{{- $rules := $text | replace "namespace=\"lightship\"" $namespace | fromYaml }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $rules.metadata.name }}
  {{- include "lightship.monitoredMetadata" $ | nindent 2 }}
spec:
  {{- toYaml $rules.spec | nindent 2 }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: grafana-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels:
    grafana_dashboard: "1"
data:
  lightship.json: {{ .Files.Get "monitoring/lightship.json" | toJson }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: lightship
  {{- include "lightship.monitoredMetadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: lightship
  podMetricsEndpoints:
    {{- if .Values.tls.enabled }}
    # Lighthouses and sidecars have different names in their certificates, so each kind gets an endpoint.
    {{- range list "lighthouse" "sidecar" }}
    - port: http
      interval: 15s
      authorization:
        credentials: {name: lightship-viewer, key: token}
      scheme: https
      tlsConfig:
        serverName: {{ . }}.{{ $.Release.Namespace }}.svc
        ca:
          secret: {name: {{ . }}-tls, key: ca.crt}
      relabelings:
        - action: keep
          sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
          regex: {{ . }}
    {{- end }}
    {{- else }}
    - port: http
      interval: 15s
      authorization:
        credentials: {name: lightship-viewer, key: token}
    {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: lightship-metrics
  {{- include "lightship.metadata" . | nindent 2 }}
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels:
              lightship-monitor: "true"
      ports:
        - port: 29512
{{- end }}
