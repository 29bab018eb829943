# ../job/job.yaml explains the settings that this shares with it.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: sharded
spec:
  # There is no failurePolicy, whose restarts would end the healthy replicas too. Each child Job
  # replaces its own pods.
  network:
    # The pods of a replica find each other through the lighthouse.
    enableDNSHostnames: false
  replicatedJobs:
    # Each child Job is a replica, with --nodes-per-replica pods.
    - name: replica
      replicas: 2
      template:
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
                    - --nodes-per-replica=2
                    - --ranks-per-replica=2
                    - --
                    - sharded
                  args: ["5000"]  # Steps.
                  env:
                    - name: LIGHTSHIP_JOB
                      value: sharded
                    # Each child Job has a uid of its own, which would make each replica a run.
                    - name: LIGHTSHIP_RUN_ID
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.labels['jobset.sigs.k8s.io/jobset-uid']
                    - name: LIGHTSHIP_REPLICA
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.labels['jobset.sigs.k8s.io/job-index']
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
