# Needs two secrets in its namespace, hpc-broker-urls and hpc-broker-ssh: see docs/how-to/deploy.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - disruption-budget.yaml
  - service.yaml
# The generated name holds a hash, so a change of settings rolls the workers.
configMapGenerator:
  - name: hpc-broker
    files:
      - broker.toml
images:
  - name: hpc-broker
    newName: registry.example.org/hpc-broker
    newTag: 0.1.0
