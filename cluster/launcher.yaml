# Ray's cluster launcher, on AWS. Replace the uppercase placeholders, and then, from inside the VPC:
#   ray get-auth-token --generate
#   ray up cluster/launcher.yaml
#   ray dashboard cluster/launcher.yaml      # An SSH tunnel: no node has a public address.
#   ray job submit --working-dir . jobs/train.py paper_bair data=s3://BUCKET/bair
cluster_name: vpeg
max_workers: 16
provider:
  type: aws
  region: REGION
  use_internal_ips: true
auth:
  ssh_user: ubuntu
file_mounts:
  /root/.ray/auth_token: ~/.ray/auth_token
docker:
  image: REGISTRY/vpeg-dist:cpu
  container_name: vpeg
  run_options:
    - --env=RAY_AUTH_MODE=token
    - --env=VPEG_HOME=s3://BUCKET/workspace
    - --env=MLFLOW_TRACKING_URI=https://MLFLOW_SERVER
    # The autoscaler and S3 both use the instance's role, whose credentials come from the metadata service.
    - --env=AWS_EC2_METADATA_DISABLED=false
head_node_type: head
available_node_types:
  head: # An on-demand instance that runs only the driver.
    resources: {CPU: 0}
    node_config: &instance_config
      InstanceType: m7i.2xlarge
      ImageId: AMI_WITH_DOCKER_AND_NVIDIA_DRIVERS
      IamInstanceProfile: {Name: INSTANCE_PROFILE}
      NetworkInterfaces:
        - {DeviceIndex: 0, SubnetId: PRIVATE_SUBNET, Groups: [SECURITY_GROUP], AssociatePublicIpAddress: false}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}
  # A run is planned on the nodes that are already running, so request them with min_workers.
  cpu:
    min_workers: 0
    max_workers: 8
    resources: {}
    node_config:
      <<: *instance_config
      InstanceType: c7i.4xlarge
      InstanceMarketOptions: {MarketType: spot}
  gpu:
    min_workers: 2
    max_workers: 8
    resources: {}
    docker: {worker_image: "REGISTRY/vpeg-dist:gpu"}
    node_config:
      <<: *instance_config
      InstanceType: g6e.4xlarge
      InstanceMarketOptions: {MarketType: spot}
# The image contains every dependency, and a new node has no Ray process to stop.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []
head_start_ray_commands:
  - ulimit -n 65536; ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ulimit -n 65536; ray start --address="$RAY_HEAD_IP:6379"
