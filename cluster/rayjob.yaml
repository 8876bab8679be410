# One run on the cluster of cluster/raycluster.yaml. Applying this file again resumes the run.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: vpeg-train
spec:
  entrypoint: vpeg train paper_bair data=s3://BUCKET/bair
  submissionMode: HTTPMode # The operator submits it, with the cluster's token.
  clusterSelector:
    ray.io/cluster: vpeg-ray
