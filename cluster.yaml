# A Ray cluster on AWS for sweeps. docs/cluster.md explains it. Replace BUCKET and the two IMAGE ids first.
cluster_name: sweep
max_workers: 10
idle_timeout_minutes: 2

provider:
  type: aws
  region: us-east-2
  availability_zone: us-east-2b  # one zone, for the network between workers
  cache_stopped_nodes: false
  # Nodes get no public address, so no port is open to the world. Run `ray up` from inside the VPC,
  # or through a VPN or a bastion. The subnet needs a NAT gateway to reach the package and model hubs.
  use_internal_ips: true

auth:
  ssh_user: ubuntu

head_node_type: head

available_node_types:
  head:
    resources: {CPU: 0}  # it holds the driver, the helper actors and MLflow, and trains nothing
    node_config:
      InstanceType: m7i.2xlarge
      ImageId: ami-GPU_IMAGE  # a Deep Learning Base AMI on Ubuntu 24.04
      IamInstanceProfile: {Name: sweep-head}
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 300, VolumeType: gp3}}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 48, GPU: 4, "accelerator_type:L40S": 1}
    node_config:
      InstanceType: g6e.12xlarge
      ImageId: ami-GPU_IMAGE
      IamInstanceProfile: {Name: sweep-worker}
      BlockDeviceMappings: *disk
      InstanceMarketOptions: {MarketType: spot}  # remove this line for on-demand nodes
  trainium:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 192, neuron_cores: 64}
    node_config:
      InstanceType: trn2.48xlarge
      ImageId: ami-NEURON_IMAGE  # a Neuron Deep Learning AMI on Ubuntu 24.04
      IamInstanceProfile: {Name: sweep-worker}
      BlockDeviceMappings: *disk
    worker_setup_commands:
      # The package of this name on PyPI is a placeholder, so the real one comes from AWS's index alone.
      - source ~/sweep.env && pip install --no-deps --index-url https://pip.repos.neuron.amazonaws.com "torch-neuronx==2.13.*"
      - source ~/sweep.env && pip install --extra-index-url https://pip.repos.neuron.amazonaws.com "$HOME/sweep[trainium]"

file_mounts:
  ~/sweep: .
  ~/.ray/auth_token: ~/.ray/auth_token  # from `ray get-auth-token --generate`
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]

setup_commands:
  - sudo apt-get update && sudo apt-get install --yes python3-venv
  - |
    cat > ~/sweep.env <<'END'
    source ~/venv/bin/activate
    export RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 MLFLOW_DISABLE_TELEMETRY=true
    export SWEEP_STORE=s3://BUCKET/sweeps MLFLOW_TRACKING_URI=http://127.0.0.1:5000
    END
  - python3 -m venv ~/venv && (grep -q sweep.env ~/.bashrc || echo 'source ~/sweep.env' >> ~/.bashrc)
  - source ~/sweep.env && pip install --constraint ~/sweep/constraints.txt "$HOME/sweep[chat]"

# Only the driver writes to MLflow, so its server and the dashboard both stay on the head's loopback.
head_start_ray_commands:
  - >-
    source ~/sweep.env && (curl --silent --fail http://127.0.0.1:5000/health ||
    MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false setsid nohup mlflow server --host 127.0.0.1 --port 5000 --workers 2
    --backend-store-uri sqlite:///$HOME/mlflow.db --artifacts-destination s3://BUCKET/mlflow > ~/mlflow.log 2>&1 &)
  - >-
    source ~/sweep.env && ulimit -n 65536 && (ray health-check --address 127.0.0.1:6379 ||
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml)

worker_start_ray_commands:
  - source ~/sweep.env && ulimit -n 65536 && ray start --address=$RAY_HEAD_IP:6379
  # Ray does not watch for EC2's spot notice, which comes two minutes ahead. A drain makes trials save and move.
  - |
    source ~/sweep.env && RAY_HEAD_IP=$RAY_HEAD_IP setsid nohup bash -c '
    api=http://169.254.169.254/latest
    until token=$(curl -sf -m 2 -X PUT -H "X-aws-ec2-metadata-token-ttl-seconds: 60" $api/api/token) &&
      curl -sf -m 2 -H "X-aws-ec2-metadata-token: $token" $api/meta-data/spot/instance-action &&
      RAY_ADDRESS=$RAY_HEAD_IP:6379 ray drain-node --address $RAY_HEAD_IP:6379 --reason DRAIN_NODE_REASON_PREEMPTION --reason-message spot --deadline-remaining-seconds 110
    do sleep 5; done' > ~/spot.log 2>&1 < /dev/null &
