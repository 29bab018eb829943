apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: sidecar
  {{- include "lightship.metadata" . | nindent 2 }}
spec:
  # A node's new sidecar is ready before its old one is stopped.
  updateStrategy:
    rollingUpdate:
      maxSurge: 10%
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/component: sidecar
  template:
    metadata:
      labels:
        app.kubernetes.io/name: lightship
        app.kubernetes.io/component: sidecar
    spec:
      {{- include "lightship.pod" (list . "sidecar") | nindent 6 }}
      # Leaves out nodes on which nobody trains, and those that are labelled lightship-sidecar=false.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: node-role.kubernetes.io/control-plane, operator: DoesNotExist}
                  - {key: type, operator: NotIn, values: [virtual-kubelet]}
                  - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate]}
                  - {key: lightship-sidecar, operator: NotIn, values: ["false"]}
      containers:
        -
          {{- include "lightship.container" (list . "sidecar") | nindent 10 }}
          args:
            - --lighthouse=lighthouse.$(NAMESPACE).svc:29510
            - --listen=[$(POD_IP)]:29511
            - --health=[$(POD_IP)]:29513
            - --node=$(NODE_NAME)
            {{- if .Values.tls.enabled }}
            - --tls-ca=/etc/lightship/tls/ca.crt
            - --tls-cert=/etc/lightship/tls/tls.crt
            - --tls-key=/etc/lightship/tls/tls.key
            {{- end }}
            {{- if .Values.monitoring.enabled }}
            - --http=[$(POD_IP)]:29512
            - --http-token-file=/etc/lightship/viewer/token
            {{- end }}
            {{- range .Values.sidecar.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          ports:
            - name: grpc
              containerPort: 29511
            - name: health
              containerPort: 29513
            {{- if .Values.monitoring.enabled }}
            - name: http
              containerPort: 29512
            {{- end }}
          volumeMounts:
            {{- if .Values.tls.enabled }}
            - {name: tls, mountPath: /etc/lightship/tls, readOnly: true}
            {{- end }}
            {{- if .Values.monitoring.enabled }}
            - {name: viewer, mountPath: /etc/lightship/viewer, readOnly: true}
            {{- end }}
      volumes:
        {{- if .Values.tls.enabled }}
        - {name: tls, secret: {secretName: sidecar-tls, defaultMode: 0440}}
        {{- end }}
        {{- if .Values.monitoring.enabled }}
        - {name: viewer, secret: {secretName: lightship-viewer, defaultMode: 0440}}
        {{- end }}
---
# Leads each trainer to the sidecar on its own node, with no host port or host path.
apiVersion: v1
kind: Service
metadata:
  name: sidecar
  {{- include "lightship.metadata" . | nindent 2 }}
spec:
  internalTrafficPolicy: Local
  selector:
    app.kubernetes.io/component: sidecar
  ports:
    - name: grpc
      port: 29511
      targetPort: grpc
