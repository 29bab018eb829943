apiVersion: batch/v1
kind: Job
metadata:
  name: fashion-mnist
  namespace: training
spec:
  template:
    spec:
      containers:
        - name: trainer
          env:
            - name: LIGHTSHIP_TLS_CA
              value: /etc/lightship/ca/ca.crt
          volumeMounts:
            - name: ca
              mountPath: /etc/lightship/ca
              readOnly: true
      volumes:
        - name: ca
          secret:
            secretName: lightship-ca
