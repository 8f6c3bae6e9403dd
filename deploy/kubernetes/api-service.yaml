# For the HTTP API and the dashboard, once base/broker.toml turns them on. api-ingress.yaml adds TLS.
apiVersion: v1
kind: Service
metadata:
  name: hpc-broker-api
spec:
  selector:
    app.kubernetes.io/name: hpc-broker
  ports:
    - name: api
      port: 8080
      targetPort: 8080
