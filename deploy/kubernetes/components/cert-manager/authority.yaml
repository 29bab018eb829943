# An authority for this installation alone.
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: lightship-self-signed
  namespace: lightship
  labels:
    app.kubernetes.io/name: lightship
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: lightship-authority
  namespace: lightship
  labels:
    app.kubernetes.io/name: lightship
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
  namespace: lightship
  labels:
    app.kubernetes.io/name: lightship
spec:
  ca:
    secretName: lightship-authority
