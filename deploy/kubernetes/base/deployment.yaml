apiVersion: apps/v1
kind: Deployment
metadata:
  name: hpc-broker
  labels:
    app.kubernetes.io/name: hpc-broker
spec:
  replicas: 2
  strategy:
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: hpc-broker
  template:
    metadata:
      labels:
        app.kubernetes.io/name: hpc-broker
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      terminationGracePeriodSeconds: 40 # a worker drains within 25 s
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: hpc-broker
      containers:
        - name: worker
          image: hpc-broker
          env:
            - name: HPC_BROKER_AMQP_URL
              valueFrom:
                secretKeyRef:
                  name: hpc-broker-urls
                  key: amqp_url
            - name: HPC_BROKER_DATABASE_URL
              valueFrom:
                secretKeyRef:
                  name: hpc-broker-urls
                  key: database_url
          ports:
            - name: http
              containerPort: 9464
          startupProbe:
            httpGet:
              path: /healthz
              port: http
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          # This does not use /readyz, because a restart would not end an outage of RabbitMQ or the database.
          livenessProbe:
            httpGet:
              path: /healthz
              port: http
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet:
              path: /readyz
              port: http
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests:
              cpu: 250m
              memory: 256Mi
            limits:
              memory: 2Gi
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: settings
              mountPath: /etc/hpc-broker
              readOnly: true
            # The whole folder is mounted, without subPath, so that a renewed key reaches running workers.
            - name: ssh
              mountPath: /etc/hpc-broker-ssh
              readOnly: true
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: settings
          configMap:
            name: hpc-broker
        - name: ssh
          secret:
            secretName: hpc-broker-ssh
            defaultMode: 288 # 0440
        - name: tmp
          emptyDir:
            sizeLimit: 64Mi
