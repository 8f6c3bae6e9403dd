# For the HTTP API, once base/broker.toml turns it on. Put an Ingress or a Gateway with TLS in front of it.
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
