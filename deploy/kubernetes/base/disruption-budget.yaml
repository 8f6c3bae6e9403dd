apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: hpc-broker
  labels:
    app.kubernetes.io/name: hpc-broker
spec:
  maxUnavailable: 1
  # While RabbitMQ or the database is down, no worker is ready, and that must not block a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: hpc-broker
