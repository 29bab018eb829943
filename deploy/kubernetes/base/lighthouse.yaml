apiVersion: apps/v1
kind: Deployment
metadata:
  name: lighthouse
spec:
  replicas: 2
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
        app.kubernetes.io/component: lighthouse
    spec:
      serviceAccountName: lighthouse
      priorityClassName: lightship-lighthouse
      enableServiceLinks: false
      # With no standby to take over, the lighthouse waits up to 25 s for trainers to drain.
      terminationGracePeriodSeconds: 30
      nodeSelector:
        kubernetes.io/os: linux
      # By default the lighthouse of a lost node would be replaced only after 300 s.
      tolerations:
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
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
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: lighthouse
          image: lightship
          command: [lightship, lighthouse]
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
          # A standby is ready too: it sends its clients to the leader.
          readinessProbe:
            grpc:
              port: 29513
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            grpc:
              port: 29513
            periodSeconds: 10
            timeoutSeconds: 5
          # There is no CPU limit, because throttling would delay every step of every job.
          resources:
            requests:
              cpu: 500m
              memory: 256Mi
            limits:
              memory: 2Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: tokens
              mountPath: /etc/lightship/tokens
              readOnly: true
      volumes:
        - name: tokens
          secret:
            secretName: lightship-tokens
            defaultMode: 0440
---
apiVersion: v1
kind: Service
metadata:
  name: lighthouse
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
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/component: lighthouse
