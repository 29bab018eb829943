# ../job/job.yaml explains the settings that this shares with it.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: sharded
spec:
  # Each group is a replica. `kubectl scale` changes their number while they train.
  replicas: 2
  leaderWorkerTemplate:
    # `lightship run` takes this as --nodes-per-replica.
    size: 2
    # `lightship run` restarts a replica inside its pods, so a group need not be made anew.
    restartPolicy: None
    workerTemplate:
      spec:
        automountServiceAccountToken: false
        terminationGracePeriodSeconds: 30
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
              - --ranks-per-replica=2
              - --
              - sharded
            args: ["5000"]  # Steps.
            env:
              - name: LIGHTSHIP_JOB
                value: sharded
              # No label of these pods has the set's uid, so change this for each new run.
              - name: LIGHTSHIP_RUN_ID
                value: first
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
