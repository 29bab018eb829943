# ../job/job.yaml explains the settings that this shares with it.
apiVersion: batch/v1
kind: Job
metadata:
  name: transformer
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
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
      # Time to finish a step and write a checkpoint.
      terminationGracePeriodSeconds: 300
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: trainer
          image: lightship-pytorch
          command:
            - lightship
            - run
            - --address=sidecar.lightship.svc:29511,lighthouse.lightship.svc:29510
            # One rank for each of the pod's GPUs.
            - --ranks-per-replica=2
            - --
            - python
            - /opt/lightship/examples/transformer.py
          # The folder does not name the run, so a new Job resumes where the last one saved.
          args: [--device=cuda, --checkpoints=/checkpoints/transformer, --steps=5000]
          env:
            - name: LIGHTSHIP_JOB
              value: transformer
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
            # PyTorch names its caches after the user, who may have no entry in /etc/passwd.
            - name: USER
              value: trainer
            - name: HOME
              value: /tmp
            - name: LIGHTSHIP_TOKEN_FILE
              value: /etc/lightship/token/token
          resources:
            requests:
              cpu: "1"
              memory: 4Gi
            limits:
              memory: 16Gi
              nvidia.com/gpu: 2
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: token
              mountPath: /etc/lightship/token
              readOnly: true
            - name: checkpoints
              mountPath: /checkpoints
            - name: shared-memory
              mountPath: /dev/shm
            - name: scratch
              mountPath: /tmp
      volumes:
        - name: token
          secret:
            secretName: transformer-token
            defaultMode: 0440
        - name: checkpoints
          persistentVolumeClaim:
            claimName: checkpoints
        # NCCL and data loaders need more than the 64 MiB that a container has by default.
        - name: shared-memory
          emptyDir:
            medium: Memory
        - name: scratch
          emptyDir: {}
