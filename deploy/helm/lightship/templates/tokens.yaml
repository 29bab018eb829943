{{- if .Values.tokens.generate }}
{{- $existing := (lookup "v1" "Secret" .Release.Namespace "lightship-tokens").data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: lightship-tokens
  {{- include "lightship.metadata" . | nindent 2 }}
  annotations:
    # Every job's token is made from the key, so the key also outlasts `helm uninstall`.
    helm.sh/resource-policy: keep
data:
  {{- range list "token-key" "operator-token" }}
  {{ . }}: {{ get $existing . | default (randAlphaNum 64 | b64enc) | quote }}
  {{- end }}
{{- end }}
