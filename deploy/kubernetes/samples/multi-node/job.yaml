# ../job/job.yaml explains the settings that this shares with it.
apiVersion: batch/v1
kind: Job
metadata:
  name: sharded
spec:
  # Indexes 0 and 1 are one replica, and 2 and 3 the other. Keep these a multiple of
  # --nodes-per-replica.
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimitPerIndex: 10
  podFailurePolicy:
    rules:
      - action: Ignore
        onExitCodes:
          operator: In
          values: [75]
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
      - action: FailJob
        onExitCodes:
          operator: In
          values: [2, 3]
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 30
      # The list is empty so that a kustomize component can append to it.
      tolerations: []
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: trainer
          image: lightship-example
          command:
            - lightship
            - run
            - --address=sidecar.lightship.svc:29511,lighthouse.lightship.svc:29510
            - --nodes-per-replica=2
            - --ranks-per-replica=2
            - --
            - sharded
          args: ["5000"]  # Steps.
          env:
            - name: LIGHTSHIP_JOB
              value: sharded
            - name: LIGHTSHIP_RUN_ID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
            - name: LIGHTSHIP_NODE
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: LIGHTSHIP_ADVERTISE
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - name: LIGHTSHIP_TOKEN_FILE
              value: /etc/lightship/token/token
          resources:
            requests:
              cpu: 250m
              memory: 256Mi
            limits:
              memory: 1Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: token
              mountPath: /etc/lightship/token
              readOnly: true
      volumes:
        - name: token
          secret:
            secretName: sharded-token
            defaultMode: 0440
