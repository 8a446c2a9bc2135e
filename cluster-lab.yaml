# A Ray cluster for Longtail on your own machines, over SSH. The head trains too.
# Run `make cluster-up CLUSTER=cluster-lab.yaml` from this folder. docs/cluster.md says what each machine needs.
# The places to edit are marked EDIT.

cluster_name: longtail-lab

provider:
  type: local
  head_ip: 192.0.2.10  # EDIT
  worker_ips: [192.0.2.11, 192.0.2.12]  # EDIT

auth:
  ssh_user: YOUR_USER  # EDIT
  ssh_private_key: ~/.ssh/id_ed25519  # EDIT: Ray copies this key to the head, which logs in to the workers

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
  # On machines that are listed by address, Ray's newer autoscaler counts the head as a worker and leaves one out.
  - >-
    RAY_enable_autoscaler_v2=0 MLFLOW_TRACKING_URI=http://127.0.0.1:5000 no_proxy=127.0.0.1,${no_proxy:-$NO_PROXY}
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - no_proxy=127.0.0.1,$RAY_HEAD_IP,${no_proxy:-$NO_PROXY} ray start --address=$RAY_HEAD_IP:6379
