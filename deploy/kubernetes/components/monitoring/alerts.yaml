# Alerts on the pods, from kube-state-metrics.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: lightship
  namespace: lightship
  labels:
    app.kubernetes.io/name: lightship
    # By default, kube-prometheus-stack takes only objects that have its release's name here.
    release: kube-prometheus-stack
spec:
  groups:
    - name: lightship
      rules:
        - alert: LightshipLighthouseDown
          expr: kube_deployment_status_replicas_available{namespace="lightship", deployment="lighthouse"} == 0
          for: 1m
          labels:
            severity: critical
          annotations:
            summary: No lighthouse is available, so no job commits a step.
            description: Trainers give up after lighthouse_timeout, 10 minutes by default.
        - alert: LightshipNoStandby
          expr: kube_deployment_status_replicas_available{namespace="lightship", deployment="lighthouse"} == 1
          for: 10m
          labels:
            severity: warning
          annotations:
            summary: Only one lighthouse is available.
            description: If it fails, all jobs wait until another has been scheduled.
        # Measured from the scrape, so that a long scrape interval does not age the Lease.
        - alert: LightshipLeaseStale
          expr: |
            timestamp(kube_lease_renew_time{namespace="lightship", lease="lightship.leader"})
              - kube_lease_renew_time{namespace="lightship", lease="lightship.leader"} > 30
            or absent(kube_lease_renew_time{namespace="lightship", lease="lightship.leader"})
          for: 1m
          labels:
            severity: critical
          annotations:
            summary: No lighthouse is renewing the leader's Lease.
            description: Until one can write to the API server, no replica joins and any failure stalls its job.
        - alert: LightshipSidecarsUnavailable
          expr: kube_daemonset_status_number_unavailable{namespace="lightship", daemonset="sidecar"} > 0
          for: 10m
          labels:
            severity: warning
          annotations:
            summary: "{{ $value }} nodes have no sidecar."
            description: Their trainers connect straight to the lighthouse, which adds to its load.
