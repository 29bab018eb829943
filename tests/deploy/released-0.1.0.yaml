# What `kubectl kustomize deploy/kubernetes/overlays/tls` printed in release 0.1.0. Never edit it.
apiVersion: v1
kind: Namespace
metadata:
  labels:
    app.kubernetes.io/name: lightship
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
  name: lightship
---
apiVersion: v1
kind: ServiceAccount
metadata:
  labels:
    app.kubernetes.io/name: lightship
  name: lighthouse
  namespace: lightship
---
apiVersion: v1
automountServiceAccountToken: false
kind: ServiceAccount
metadata:
  labels:
    app.kubernetes.io/name: lightship
  name: sidecar
  namespace: lightship
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/name: lightship
  name: lighthouse
  namespace: lightship
rules:
- apiGroups:
  - ""
  resources:
  - configmaps
  verbs:
  - get
  - list
  - create
  - update
  - delete
- apiGroups:
  - coordination.k8s.io
  resourceNames:
  - lightship.leader
  resources:
  - leases
  verbs:
  - get
  - update
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  verbs:
  - create
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/name: lightship
  name: lighthouse
  namespace: lightship
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: lighthouse
subjects:
- kind: ServiceAccount
  name: lighthouse
  namespace: lightship
---
apiVersion: v1
kind: Service
metadata:
  labels:
    app.kubernetes.io/name: lightship
  name: lighthouse
  namespace: lightship
spec:
  ports:
  - name: grpc
    port: 29510
    targetPort: grpc
  selector:
    app.kubernetes.io/component: lighthouse
---
apiVersion: v1
kind: Service
metadata:
  labels:
    app.kubernetes.io/name: lightship
  name: sidecar
  namespace: lightship
spec:
  internalTrafficPolicy: Local
  ports:
  - name: grpc
    port: 29511
    targetPort: grpc
  selector:
    app.kubernetes.io/component: sidecar
---
apiVersion: apps/v1
kind: Deployment
metadata:
  labels:
    app.kubernetes.io/name: lightship
  name: lighthouse
  namespace: lightship
spec:
  minReadySeconds: 5
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/component: lighthouse
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/component: lighthouse
        app.kubernetes.io/name: lightship
    spec:
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - podAffinityTerm:
              labelSelector:
                matchLabels:
                  app.kubernetes.io/component: lighthouse
              topologyKey: kubernetes.io/hostname
            weight: 100
      containers:
      - args:
        - --store=kubernetes:$(NAMESPACE)
        - --listen=[$(POD_IP)]:29510
        - --listen=127.0.0.1:29510
        - --advertise=$(POD_IP)
        - --http=[$(POD_IP)]:29512,127.0.0.1:29512
        - --health=[$(POD_IP)]:29513
        - --token-key-file=/etc/lightship/tokens/token-key
        - --operator-token-file=/etc/lightship/tokens/operator-token
        - --tls-cert=/etc/lightship/tls/tls.crt
        - --tls-key=/etc/lightship/tls/tls.key
        command:
        - lightship
        - lighthouse
        env:
        - name: NAMESPACE
          valueFrom:
            fieldRef:
              fieldPath: metadata.namespace
        - name: POD_IP
          valueFrom:
            fieldRef:
              fieldPath: status.podIP
        image: lightship:0.1.0
        livenessProbe:
          grpc:
            port: 29513
          periodSeconds: 10
          timeoutSeconds: 5
        name: lighthouse
        ports:
        - containerPort: 29510
          name: grpc
        - containerPort: 29512
          name: http
        - containerPort: 29513
          name: health
        readinessProbe:
          grpc:
            port: 29513
          periodSeconds: 2
          timeoutSeconds: 2
        resources:
          limits:
            memory: 2Gi
          requests:
            cpu: 500m
            memory: 256Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
        volumeMounts:
        - mountPath: /etc/lightship/tokens
          name: tokens
          readOnly: true
        - mountPath: /etc/lightship/tls
          name: tls
          readOnly: true
      enableServiceLinks: false
      securityContext:
        fsGroup: 65532
        runAsGroup: 65532
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      serviceAccountName: lighthouse
      terminationGracePeriodSeconds: 10
      volumes:
      - name: tokens
        secret:
          defaultMode: 288
          secretName: lightship-tokens
      - name: tls
        secret:
          defaultMode: 288
          secretName: lighthouse-tls
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  labels:
    app.kubernetes.io/name: lightship
  name: lighthouse
  namespace: lightship
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/component: lighthouse
  unhealthyPodEvictionPolicy: AlwaysAllow
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  labels:
    app.kubernetes.io/name: lightship
  name: sidecar
  namespace: lightship
spec:
  selector:
    matchLabels:
      app.kubernetes.io/component: sidecar
  template:
    metadata:
      labels:
        app.kubernetes.io/component: sidecar
        app.kubernetes.io/name: lightship
    spec:
      containers:
      - args:
        - --lighthouse=lighthouse.$(NAMESPACE).svc:29510
        - --listen=[$(POD_IP)]:29511
        - --health=[$(POD_IP)]:29513
        - --node=$(NODE_NAME)
        - --tls-ca=/etc/lightship/tls/ca.crt
        - --tls-cert=/etc/lightship/tls/tls.crt
        - --tls-key=/etc/lightship/tls/tls.key
        command:
        - lightship
        - sidecar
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
        image: lightship:0.1.0
        livenessProbe:
          grpc:
            port: 29513
          periodSeconds: 10
          timeoutSeconds: 5
        name: sidecar
        ports:
        - containerPort: 29511
          name: grpc
        - containerPort: 29513
          name: health
        readinessProbe:
          grpc:
            port: 29513
          periodSeconds: 2
          timeoutSeconds: 2
        resources:
          limits:
            memory: 512Mi
          requests:
            cpu: 100m
            memory: 64Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
        volumeMounts:
        - mountPath: /etc/lightship/tls
          name: tls
          readOnly: true
      enableServiceLinks: false
      securityContext:
        fsGroup: 65532
        runAsGroup: 65532
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      serviceAccountName: sidecar
      terminationGracePeriodSeconds: 30
      tolerations:
      - effect: NoSchedule
        operator: Exists
      volumes:
      - name: tls
        secret:
          defaultMode: 288
          secretName: sidecar-tls
  updateStrategy:
    rollingUpdate:
      maxSurge: 10%
      maxUnavailable: 0
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  labels:
    app.kubernetes.io/name: lightship
  name: lightship
  namespace: lightship
spec:
  ingress:
  - from:
    - podSelector: {}
    - namespaceSelector:
        matchLabels:
          lightship-client: "true"
    ports:
    - port: 29510
    - port: 29511
  podSelector: {}
  policyTypes:
  - Ingress
