# Any replica may be the one that saves, so the pods of all nodes mount this. Add a storageClassName
# if the cluster's default class has no ReadWriteMany.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: checkpoints
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 10Gi
