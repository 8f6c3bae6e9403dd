apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: hpc-broker
spec:
  scaleTargetRef:
    name: hpc-broker
  # Never scale to zero. The queues can be empty while jobs are running, and a worker must follow those jobs.
  minReplicaCount: 2
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:
          stabilizationWindowSeconds: 600 # Scaling moves sites, and each move needs a new SSH login.
  # `value` is waiting requests per worker. The queues' names begin with the `namespace` setting. With
  # several tenants, each has its own queue for submits, hpc.submit:TENANT, which needs a trigger too.
  triggers:
    - type: rabbitmq
      authenticationRef:
        name: hpc-broker
      metadata:
        protocol: amqp
        queueName: hpc.submit
        mode: QueueLength
        value: "5000"
    - type: rabbitmq
      authenticationRef:
        name: hpc-broker
      metadata:
        protocol: amqp
        queueName: hpc.query
        mode: QueueLength
        value: "500"
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: hpc-broker
spec:
  secretTargetRef:
    - parameter: host
      name: hpc-broker-urls
      key: amqp_url
