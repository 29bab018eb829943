# Alerts on Lightship's own metrics. What follows "spec:" is also a rule file for plain Prometheus.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: lightship-jobs
  namespace: lightship
  labels:
    app.kubernetes.io/name: lightship
    # By default, kube-prometheus-stack takes only objects that have its release's name here.
    release: kube-prometheus-stack
spec:
  groups:
    - name: lightship-jobs
      rules:
        - alert: LightshipJobStalled
          expr: lightship_stalled == 1
          for: 5m
          labels:
            severity: critical
          annotations:
            summary: "Job {{ $labels.training_job }} is not committing."
            description: The command `lightship status` gives the cause.
        - alert: LightshipJobFailed
          expr: lightship_failed == 1
          labels:
            severity: critical
          annotations:
            summary: "Job {{ $labels.training_job }} has failed."
            description: The command `lightship status` gives the cause.
        - alert: LightshipJobRolledBack
          expr: increase(lightship_rollbacks_total[15m]) > 0
          labels:
            severity: warning
          annotations:
            summary: "Job {{ $labels.training_job }} gave up committed steps."
            description: Every replica with the latest state was lost. The command `lightship events` says how far it went back.
        - alert: LightshipStateDiverged
          expr: increase(lightship_aborts_total{cause="audit"}[15m]) > 0
          labels:
            severity: warning
          annotations:
            summary: "Replicas of job {{ $labels.training_job }} held different state."
            description: Suspect state that is not registered, or the hardware. The command `lightship events` names the replica.
        - alert: LightshipLowGoodput
          expr: sum without (cause) (rate(lightship_lost_seconds_total[30m])) > 0.1
          for: 15m
          labels:
            severity: warning
          annotations:
            summary: "Job {{ $labels.training_job }} loses over a tenth of its time."
            description: The metric lightship_lost_seconds_total has the causes.
        - alert: LightshipSlowReplica
          expr: lightship_slowdown_ratio and ignoring (replica) lightship_slow_cost_ratio > 0.1
          for: 10m
          labels:
            severity: warning
          annotations:
            summary: 'Replica {{ $labels.replica }} of job {{ $labels.training_job }} is {{ $value | printf "%.1f" }} times slower than the rest.'
            description: The others wait for over a tenth of each step, as lightship_slow_cost_ratio shows. Drain it, or train with balance="speed".
        - alert: LightshipNoLeader
          expr: max(lightship_leader) == 0
          for: 1m
          labels:
            severity: critical
          annotations:
            summary: "Lighthouses are up, but none leads."
            description: No job commits. Check the store.
        - alert: LightshipStoreFailing
          expr: lightship_store_up == 0
          for: 1m
          labels:
            severity: critical
          annotations:
            summary: "{{ $labels.instance }} cannot use its store."
            description: No replica joins, and any failure stalls its job.
        - alert: LightshipStoreSlow
          expr: histogram_quantile(0.9, rate(lightship_store_request_seconds_bucket{operation="write"}[5m])) > 0.25
          for: 10m
          labels:
            severity: warning
          annotations:
            summary: "The store of {{ $labels.instance }} is slow."
            description: Each recovery waits for two writes.
        - alert: LightshipSidecarCutOff
          expr: lightship_sidecar_connected == 0 and lightship_sidecar_ranks > 0
          for: 1m
          labels:
            severity: warning
          annotations:
            summary: "The sidecar {{ $labels.instance }} reaches no lighthouse."
            description: Trainers on its node that have no other address are waiting.
