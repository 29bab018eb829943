{{/* An object's metadata, after its name. */}}
{{- define "lightship.metadata" -}}
namespace: {{ .Release.Namespace | quote }}
labels:
  app.kubernetes.io/name: lightship
{{- end }}

{{/* The same for an object that Prometheus must select. */}}
{{- define "lightship.monitoredMetadata" -}}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- merge (dict "app.kubernetes.io/name" "lightship") (.Values.monitoring.labels | default dict) | toYaml | nindent 2 }}
{{- end }}

{{/*
The parts of a pod's spec that a lighthouse and a sidecar share. Like the next template, it takes a
list of the root context and the component's name.
*/}}
{{- define "lightship.pod" -}}
{{- $root := first . }}
{{- $component := last . }}
{{- $values := index $root.Values $component -}}
serviceAccountName: {{ $component }}
priorityClassName: {{ $values.priorityClassName | default (printf "%s-%s" $root.Release.Namespace $component) | quote }}
enableServiceLinks: false
# Longer than --stop-grace, the 25 s for which it may wait for trainers to drain.
terminationGracePeriodSeconds: 30
{{- with $root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
nodeSelector: {{ toJson $values.nodeSelector }}
tolerations: {{ toJson $values.tolerations }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile:
    type: RuntimeDefault
{{- end }}

{{/* The parts of a container that they share. */}}
{{- define "lightship.container" -}}
{{- $root := first . }}
{{- $component := last . -}}
name: {{ $component }}
image: {{ printf "%s:%s" $root.Values.image.repository ($root.Values.image.tag | default $root.Chart.AppVersion) | quote }}
command: [lightship, {{ $component }}]
readinessProbe:
  grpc:
    port: 29513
  periodSeconds: 2
  timeoutSeconds: 2
livenessProbe:
  grpc:
    port: 29513
  periodSeconds: 10
  timeoutSeconds: 5
resources: {{ toJson (index $root.Values $component).resources }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end }}
