- op: add
  path: /spec/template/spec/containers/0/args/-
  value: --tls-ca=/etc/lightship/tls/ca.crt
- op: add
  path: /spec/template/spec/containers/0/args/-
  value: --tls-cert=/etc/lightship/tls/tls.crt
- op: add
  path: /spec/template/spec/containers/0/args/-
  value: --tls-key=/etc/lightship/tls/tls.key
- op: add
  path: /spec/template/spec/containers/0/volumeMounts/-
  value: {name: tls, mountPath: /etc/lightship/tls, readOnly: true}
- op: add
  path: /spec/template/spec/volumes/-
  value: {name: tls, secret: {secretName: sidecar-tls, defaultMode: 0440}}
