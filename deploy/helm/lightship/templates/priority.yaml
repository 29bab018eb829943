{{- if not .Values.lighthouse.priorityClassName }}
---
# Every job waits while no lighthouse runs, so a lighthouse may take the place of another pod.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ .Release.Namespace }}-lighthouse
  labels:
    app.kubernetes.io/name: lightship
value: 100000000
description: Lightship's lighthouses, without which no job commits a step.
{{- end }}
{{- if not .Values.sidecar.priorityClassName }}
---
# Trainers can go round a sidecar, so it must never take the place of one.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ .Release.Namespace }}-sidecar
  labels:
    app.kubernetes.io/name: lightship
value: 100000000
preemptionPolicy: Never
description: Lightship's sidecars, which trainers do not displace and which displace nothing.
{{- end }}
