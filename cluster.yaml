# A Ray cluster on AWS for Longtail: a small head, and spot GPU workers that come and go with the work.
# Run `make cluster-up` from this folder. docs/cluster.md has the whole way, and says what has been tried.
# The two places to edit are marked EDIT.

cluster_name: longtail
max_workers: 16  # EDIT: the most GPU machines at once. `longtail run --max-gpus` limits each run
idle_timeout_minutes: 3

provider:
  type: aws
  region: us-west-2  # EDIT: your bucket's region
  cache_stopped_nodes: false
  # Ray opens only SSH in this group, to the world unless you have made the group yourself as the docs show.
  # The dashboard and MLflow listen on the head's own 127.0.0.1.
  security_group: {GroupName: longtail}

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py311-cu130
  container_name: longtail
  run_options:
    - --ulimit nofile=65536:65536

head_node_type: head
available_node_types:
  head:
    max_workers: 0
    resources: {CPU: 0}  # it plans and records, and never trains
    node_config:
      InstanceType: r6i.xlarge
      IamInstanceProfile: {Name: longtail-head}  # may use the bucket, and start workers
      # Ray's default image has a driver that is too old for CUDA 13.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-22.04/latest/ami-id
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3, Throughput: 250}
  one_gpu:  # each trial with one or two workers gets these
    min_workers: 0
    resources: {CPU: 8, GPU: 1}
    node_config: &worker
      InstanceType: g5.2xlarge
      ImageId: *image
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: longtail-worker}  # may use the bucket
      BlockDeviceMappings:
        # It holds this node's copy of the resized images and features. Left alone, gp3 gives 125 MiB/s.
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 500, VolumeType: gp3, Throughput: 400}
  four_gpus:  # a trial with more workers asks for these first
    min_workers: 0
    max_workers: 4
    resources: {CPU: 48, GPU: 4}
    node_config:
      <<: *worker
      InstanceType: g5.12xlarge

# From here on, cluster.yaml and cluster-lab.yaml have the same commands.
# The code reaches every node as a wheel that `make cluster-up` builds.
file_mounts:
  /tmp/longtail: ./dist

setup_commands:
  - pip install --constraint /tmp/longtail/constraints.txt "$(ls -t /tmp/longtail/*.whl | head -n 1)[s3]"
  # pip keeps what it has if the version is the same, even though the code has changed.
  - pip install --force-reinstall --no-deps "$(ls -t /tmp/longtail/*.whl | head -n 1)"

head_start_ray_commands:
  - >-
    curl --silent --fail --noproxy 127.0.0.1 http://127.0.0.1:5000/health ||
    (mkdir -p ~/mlflow && cd ~/mlflow &&
    MLFLOW_DISABLE_TELEMETRY=true MLFLOW_MODEL_CATALOG_URI= MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false
    setsid --fork mlflow server --host 127.0.0.1 --port 5000 --workers 1 --backend-store-uri sqlite:///mlflow.db
    --artifacts-destination artifacts > server.log 2>&1 < /dev/null)
  - ray stop
  - >-
    MLFLOW_TRACKING_URI=http://127.0.0.1:5000 no_proxy=127.0.0.1,${no_proxy:-$NO_PROXY}
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - no_proxy=127.0.0.1,$RAY_HEAD_IP,${no_proxy:-$NO_PROXY} ray start --address=$RAY_HEAD_IP:6379
