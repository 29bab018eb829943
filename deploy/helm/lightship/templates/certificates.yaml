{{- if .Values.tls.certManager.enabled }}
{{- if not .Values.tls.enabled }}
{{- fail "tls.certManager.enabled only makes the certificates; set tls.enabled too" }}
{{- end }}
{{- if not .Values.tls.certManager.issuerRef }}
# An authority for this installation alone.
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: lightship-self-signed
  {{- include "lightship.metadata" . | nindent 2 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: lightship-authority
  {{- include "lightship.metadata" . | nindent 2 }}
spec:
  isCA: true
  commonName: Lightship
  secretName: lightship-authority
  # Trainers hold copies of this certificate, so it lasts ten years and a renewal keeps its key.
  duration: 87600h
  privateKey:
    algorithm: ECDSA
    rotationPolicy: Never
  issuerRef:
    kind: Issuer
    name: lightship-self-signed
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: lightship
  {{- include "lightship.metadata" . | nindent 2 }}
spec:
  ca:
    secretName: lightship-authority
{{- end }}
{{- range list "lighthouse" "sidecar" }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: {{ . }}
  {{- include "lightship.metadata" $ | nindent 2 }}
spec:
  secretName: {{ . }}-tls
  dnsNames: [{{ . }}.{{ $.Release.Namespace }}.svc]
  issuerRef: {{ $.Values.tls.certManager.issuerRef | default (dict "kind" "Issuer" "name" "lightship") | toJson }}
{{- end }}
{{- end }}
