- op: add
  path: /spec/template/spec/containers/0/args/-
  value: --http=[$(POD_IP)]:29512
- op: add
  path: /spec/template/spec/containers/0/args/-
  value: --http-token-file=/etc/lightship/viewer/token
- op: add
  path: /spec/template/spec/containers/0/ports/-
  value: {name: http, containerPort: 29512}
- op: add
  path: /spec/template/spec/containers/0/volumeMounts/-
  value: {name: viewer, mountPath: /etc/lightship/viewer, readOnly: true}
- op: add
  path: /spec/template/spec/volumes/-
  value: {name: viewer, secret: {secretName: lightship-viewer, defaultMode: 0440}}
