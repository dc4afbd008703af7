# A Ray cluster on AWS for sweeps. docs/aws.md explains it.
# First replace PRIVATE_SUBNET, SECURITY_GROUP, GPU_IMAGE, NEURON_IMAGE and BUCKET.
cluster_name: sweep
max_workers: &most 10
idle_timeout_minutes: 2
auth_mode: token

provider:
  type: aws
  region: us-east-2
  cache_stopped_nodes: false
  use_internal_ips: true  # so run `ray up` inside the VPC, or through a VPN

auth:
  ssh_user: ubuntu

head_node_type: head

available_node_types:
  head:
    resources: {CPU: 0}  # it holds the driver, the helper actors and MLflow, and trains nothing
    node_config: &node
      InstanceType: m7i.2xlarge
      ImageId: ami-GPU_IMAGE
      IamInstanceProfile: {Name: sweep-head}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 300, VolumeType: gp3}}]
      # Left to itself, Ray takes any subnet, with public addresses, and opens SSH to the world.
      NetworkInterfaces:
        - {DeviceIndex: 0, SubnetId: subnet-PRIVATE_SUBNET, Groups: [sg-SECURITY_GROUP], AssociatePublicIpAddress: false}
  # Ray rents Trainium for CPU work that no CPU type can take. So the CPU types never run out before the cluster
  # does, and one has as many cores as the Trainium type.
  cpu:
    max_workers: *most
    resources: {CPU: 16}
    node_config: &spot
      <<: *node
      InstanceType: m7i.4xlarge
      IamInstanceProfile: {Name: sweep-worker}
      InstanceMarketOptions: {MarketType: spot}  # remove this line for on-demand CPU and GPU nodes
  cpu_large:
    max_workers: *most
    resources: {CPU: 192}
    node_config: {<<: *spot, InstanceType: m7i.48xlarge}
  gpu:
    max_workers: 8
    resources: {CPU: 48, GPU: 4, "accelerator_type:L40S": 1}
    node_config: {<<: *spot, InstanceType: g6e.12xlarge}
  trainium:
    max_workers: 2
    resources: {CPU: 192, neuron_cores: 64, "accelerator_type:aws-neuron-core": 1}
    node_config:
      <<: *node
      InstanceType: trn2.48xlarge
      ImageId: ami-NEURON_IMAGE
      IamInstanceProfile: {Name: sweep-worker}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 512, VolumeType: gp3}}]
      # For a Capacity Block:
      # InstanceMarketOptions: {MarketType: capacity-block}
      # CapacityReservationSpecification: {CapacityReservationTarget: {CapacityReservationId: cr-...}}
    worker_setup_commands:  # in place of setup_commands, not after them
      - source ~/sweep.env && pip install --constraint ~/sweep/constraints.txt --no-deps --index-url https://download.pytorch.org/whl/cpu torch
      - &install source ~/sweep.env && pip install --constraint ~/sweep/constraints.txt "$HOME/sweep[chat]"
      # PyPI's torch-neuronx is a placeholder, so these come from AWS's index alone.
      - source ~/sweep.env && pip install --no-deps --index-url https://pip.repos.neuron.amazonaws.com "torch-neuronx==2.13.*" "neuronx-cc==2.*" nki
      # What they depend on may move any pin but Ray's, which must be the head's, and torch's.
      - >-
        source ~/sweep.env && grep -E '^(ray|torch)==' ~/sweep/constraints.txt > ~/pins.txt &&
        pip install --constraint ~/pins.txt --extra-index-url https://pip.repos.neuron.amazonaws.com
        "$HOME/sweep[chat,trainium]" neuronx-cc nki

file_mounts:
  ~/sweep: .
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]

# Every type runs these, after the mounts and before its set-up.
initialization_commands:
  - |
    cat > ~/sweep.env <<'END'
    export PATH=~/venv/bin:$PATH RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 MLFLOW_DISABLE_TELEMETRY=true
    export SWEEP_STORE=s3://BUCKET/sweeps MLFLOW_TRACKING_URI=http://127.0.0.1:5000
    END
    grep -q sweep.env ~/.bashrc || echo 'source ~/sweep.env' >> ~/.bashrc
  - if grep -q 's3://[[:upper:]]' ~/sweep.env; then echo "Put your bucket's name in cluster.yaml." >&2; exit 1; fi
  - sudo apt-get update && sudo apt-get -o DPkg::Lock::Timeout=600 install --yes python3-venv
  # Ray refuses a node whose Python differs from the head's even in its last digit, so none uses its image's.
  - test -x ~/uv/bin/uv || (python3 -m venv ~/uv && ~/uv/bin/pip install uv==0.13.15)
  - test -x ~/venv/bin/pip || ~/uv/bin/uv venv --clear --seed --managed-python --python 3.12.16 ~/venv

setup_commands: [*install]
head_setup_commands: []

# Only the driver writes to MLflow, so its server and the dashboard both stay on the head's loopback.
head_start_ray_commands:
  - >-
    source ~/sweep.env && (curl --silent --fail http://127.0.0.1:5000/health ||
    MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false nohup setsid --fork mlflow server --host 127.0.0.1 --port 5000 --workers 2
    --backend-store-uri sqlite:///$HOME/mlflow.db --artifacts-destination s3://BUCKET/mlflow > ~/mlflow.log 2>&1 < /dev/null)
  - >-
    source ~/sweep.env && ulimit -n 65536 && (ray health-check --address 127.0.0.1:6379 ||
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml)

worker_start_ray_commands:
  # No MLflow listens on a worker's loopback, so trials must not inherit its address.
  - source ~/sweep.env && unset MLFLOW_TRACKING_URI && ulimit -n 65536 && ray start --address=$RAY_HEAD_IP:6379
  # Ray does not watch for EC2's spot notice, which comes two minutes ahead. A drain makes trials save and move.
  - |
    source ~/sweep.env && nohup setsid --fork bash -c '
    api=http://169.254.169.254/latest
    until token=$(curl -sf -m 2 -X PUT -H "X-aws-ec2-metadata-token-ttl-seconds: 60" $api/api/token) &&
      curl -sf -m 2 -H "X-aws-ec2-metadata-token: $token" $api/meta-data/spot/instance-action &&
      RAY_ADDRESS=$RAY_HEAD_IP:6379 ray drain-node --address $RAY_HEAD_IP:6379 --reason DRAIN_NODE_REASON_PREEMPTION --reason-message spot --deadline-remaining-seconds 110
    do sleep 5; done' > ~/spot.log 2>&1 < /dev/null
