# Has cert-manager make and renew the two Secrets that the component tls needs.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - authority.yaml
  - certificates.yaml
