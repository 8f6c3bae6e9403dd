# This only lets Prometheus find the workers. Requests reach them through RabbitMQ or ../api-service.yaml.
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
