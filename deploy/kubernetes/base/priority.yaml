# Every job waits while no lighthouse runs, so a lighthouse may take the place of another pod.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: lightship-lighthouse
value: 100000000
description: Lightship's lighthouses, without which no job commits a step.
---
# Trainers can go round a sidecar, so it must never take the place of one.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: lightship-sidecar
value: 100000000
preemptionPolicy: Never
description: Lightship's sidecars, which trainers do not displace and which displace nothing.
