# From the repository's root:
#   docker build -f cluster/Dockerfile -t vpeg-dist:cpu .
#   docker build -f cluster/Dockerfile -t vpeg-dist:gpu --build-arg KIND=gpu .
# torch's wheels bundle CUDA, so the GPU image needs only the host's driver.
FROM python:3.14-slim-bookworm

# The cluster launcher needs rsync and ssh, and KubeRay's health checks need wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

ARG KIND=cpu
WORKDIR /opt/vpeg-dist
COPY . .
RUN if [ "$KIND" = cpu ]; then \
        pip install --no-cache-dir --index-url https://download.pytorch.org/whl/cpu torch==2.16.0; \
    fi \
    && pip install --no-cache-dir --constraint constraints.txt ".[$KIND,s3]" \
    && printf 'provider:\n  type: local\n' >/root/ray_bootstrap_config.yaml

# With the file above, these disable the telemetry and metadata requests of Ray, MLflow and AWS.
ENV RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL="" \
    RAY_JOB_STOP_WAIT_TIME_S=30 \
    MLFLOW_DISABLE_TELEMETRY=true \
    AWS_EC2_METADATA_DISABLED=true
CMD ["vpeg", "--help"]
