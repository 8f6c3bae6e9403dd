# Only for Prometheus to find the workers: requests reach them through RabbitMQ.
apiVersion: v1
kind: Service
metadata:
  name: hpc-broker
  labels:
    app.kubernetes.io/name: hpc-broker
spec:
  clusterIP: None
  publishNotReadyAddresses: true # metrics matter most during an outage
  selector:
    app.kubernetes.io/name: hpc-broker
  ports:
    - name: http
      port: 9464
      targetPort: http
