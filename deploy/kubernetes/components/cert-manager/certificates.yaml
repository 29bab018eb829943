apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: lighthouse
  namespace: lightship
  labels:
    app.kubernetes.io/name: lightship
spec:
  secretName: lighthouse-tls
  dnsNames: [lighthouse.lightship.svc]
  issuerRef:
    kind: Issuer
    name: lightship
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: sidecar
  namespace: lightship
  labels:
    app.kubernetes.io/name: lightship
spec:
  secretName: sidecar-tls
  dnsNames: [sidecar.lightship.svc]
  issuerRef:
    kind: Issuer
    name: lightship
