# A cluster for KubeRay 1.6 or later, which generates the auth token. Replace REGISTRY, and then:
#   kubectl create secret generic vpeg --from-env-file=FILE   # VPEG_HOME, MLFLOW_TRACKING_URI, AWS_*
#   kubectl apply -f cluster/raycluster.yaml
# No port is exposed: use `kubectl port-forward`, or cluster/rayjob.yaml.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: vpeg-ray
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token}
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams: {num-cpus: "0"} # The head runs only the driver.
    template:
      metadata:
        labels: {app: vpeg}
      spec:
        terminationGracePeriodSeconds: 60
        containers:
          - name: head
            image: REGISTRY/vpeg-dist:cpu
            envFrom:
              - secretRef: {name: vpeg}
            resources:
              limits: {cpu: "4", memory: 16Gi}
  workerGroupSpecs: # For a CPU cluster, assign the replicas to the `cpu` group instead.
    - groupName: cpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        metadata:
          labels: {app: vpeg}
        spec:
          terminationGracePeriodSeconds: 60
          containers:
            - name: worker
              image: REGISTRY/vpeg-dist:cpu
              envFrom:
                - secretRef: {name: vpeg}
              resources:
                limits: {cpu: "8", memory: 32Gi}
    - groupName: gpu
      replicas: 2
      minReplicas: 2
      maxReplicas: 8
      rayStartParams: {}
      template:
        metadata:
          labels: {app: vpeg}
        spec:
          terminationGracePeriodSeconds: 60
          containers:
            - name: worker
              image: REGISTRY/vpeg-dist:gpu
              envFrom:
                - secretRef: {name: vpeg}
              resources:
                limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "1"}
---
# Only this cluster's pods and KubeRay's operator may connect to it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: vpeg
spec:
  podSelector:
    matchLabels: {app: vpeg}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: vpeg}
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
