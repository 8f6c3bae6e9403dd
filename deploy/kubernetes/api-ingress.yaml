# TLS for the HTTP API and the dashboard. Any worker can answer any call, so no affinity is needed. Set your
# controller to pass bodies of 12 MiB, and not to buffer responses.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: hpc-broker-api
spec:
  tls:
    - hosts: [hpc.example.org]
      secretName: hpc-broker-tls
  rules:
    - host: hpc.example.org
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: hpc-broker-api
                port:
                  name: api
