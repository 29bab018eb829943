apiVersion: batch/v1
kind: Job
metadata:
  name: fashion-mnist
spec:
  # Each index is a replica. `lightship run` restarts a failed trainer inside its pod, so the Job
  # replaces a pod only after a drain, an eviction, or many failures with no progress.
  completionMode: Indexed
  completions: 3
  parallelism: 3
  backoffLimitPerIndex: 10
  podFailurePolicy:
    rules:
      # `lightship run` exits with 0 only when training has finished, and with 75 after a drain.
      - action: Ignore
        onExitCodes:
          operator: In
          values: [75]
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
      # A wrong flag, or a failure after the last step. No retry will mend those.
      - action: FailJob
        onExitCodes:
          operator: In
          values: [2, 3]
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      # Time to finish a step and leave.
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
            # The first that answers is used, so a sidecar that is missing drops nobody.
            - --address=sidecar.lightship.svc:29511,lighthouse.lightship.svc:29510
            - --
            - fashion_mnist
          args: [--steps=5000]
          env:
            - name: LIGHTSHIP_JOB
              value: fashion-mnist
            # The run id is new with each Job. A replica that restarts after its run has finished
            # then exits with 0.
            - name: LIGHTSHIP_RUN_ID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
            # The name that `lightship drain --node` and `lightship cordon` know.
            - name: LIGHTSHIP_NODE
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: LIGHTSHIP_ADVERTISE
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - name: LIGHTSHIP_MIN_REPLICAS
              value: "2"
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
            secretName: fashion-mnist-token
            defaultMode: 0440
