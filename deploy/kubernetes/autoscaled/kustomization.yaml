# The base, scaled on the depth of the request queues. Needs KEDA in the cluster.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
  - scaling.yaml
patches:
  # Remove the fixed number of replicas, or every `kubectl apply` would undo the scaling.
  - target:
      kind: Deployment
      name: hpc-broker
    patch: |
      - op: remove
        path: /spec/replicas
