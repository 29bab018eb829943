apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: sidecar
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
        app.kubernetes.io/component: sidecar
    spec:
      serviceAccountName: sidecar
      priorityClassName: lightship-sidecar
      enableServiceLinks: false
      # The sidecar waits up to 25 s for local trainers to drain.
      terminationGracePeriodSeconds: 30
      nodeSelector:
        kubernetes.io/os: linux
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
      # Accelerator nodes are often tainted.
      tolerations:
        - operator: Exists
          effect: NoSchedule
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: sidecar
          image: lightship
          command: [lightship, sidecar]
          args:
            - --lighthouse=lighthouse.$(NAMESPACE).svc:29510
            - --listen=[$(POD_IP)]:29511
            - --health=[$(POD_IP)]:29513
            - --node=$(NODE_NAME)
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
          resources:
            requests:
              cpu: 100m
              memory: 64Mi
            limits:
              memory: 512Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          # These lists are empty so that the kustomize components can append to them.
          volumeMounts: []
      volumes: []
---
# Leads each trainer to the sidecar on its own node, with no host port or host path.
apiVersion: v1
kind: Service
metadata:
  name: sidecar
spec:
  internalTrafficPolicy: Local
  selector:
    app.kubernetes.io/component: sidecar
  ports:
    - name: grpc
      port: 29511
      targetPort: grpc
