apiVersion: apps/v1
kind: Deployment
metadata:
  name: lighthouse
  {{- include "lightship.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.lighthouse.replicas }}
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  minReadySeconds: 5
  selector:
    matchLabels:
      app.kubernetes.io/component: lighthouse
  template:
    metadata:
      labels:
        app.kubernetes.io/name: lightship
        app.kubernetes.io/component: lighthouse
    spec:
      {{- include "lightship.pod" (list . "lighthouse") | nindent 6 }}
      affinity:
        # Spreading over nodes is preferred but not required, so that a small cluster can still run
        # and upgrade the lighthouses.
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/component: lighthouse
      containers:
        -
          {{- include "lightship.container" (list . "lighthouse") | nindent 10 }}
          args:
            - --store=kubernetes:$(NAMESPACE)
            # The brackets suit both IPv4 and IPv6. Loopback serves kubectl exec and port-forward.
            - --listen=[$(POD_IP)]:29510
            - --listen=127.0.0.1:29510
            - --advertise=$(POD_IP)
            - --http=[$(POD_IP)]:29512,127.0.0.1:29512
            - --health=[$(POD_IP)]:29513
            - --token-key-file=/etc/lightship/tokens/token-key
            - --operator-token-file=/etc/lightship/tokens/operator-token
            {{- if .Values.tls.enabled }}
            - --tls-cert=/etc/lightship/tls/tls.crt
            - --tls-key=/etc/lightship/tls/tls.key
            {{- end }}
            {{- range .Values.lighthouse.extraArgs }}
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
          ports:
            - name: grpc
              containerPort: 29510
            - name: http
              containerPort: 29512
            - name: health
              containerPort: 29513
          volumeMounts:
            - {name: tokens, mountPath: /etc/lightship/tokens, readOnly: true}
            {{- if .Values.tls.enabled }}
            - {name: tls, mountPath: /etc/lightship/tls, readOnly: true}
            {{- end }}
      volumes:
        - {name: tokens, secret: {secretName: lightship-tokens, defaultMode: 0440}}
        {{- if .Values.tls.enabled }}
        - {name: tls, secret: {secretName: lighthouse-tls, defaultMode: 0440}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: lighthouse
  {{- include "lightship.metadata" . | nindent 2 }}
spec:
  selector:
    app.kubernetes.io/component: lighthouse
  ports:
    - name: grpc
      port: 29510
      targetPort: grpc
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: lighthouse
  {{- include "lightship.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/component: lighthouse
