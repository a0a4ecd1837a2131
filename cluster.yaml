# A CPU head and 0 to 8 MI300X workers on Azure. From a checkout: `ray up cluster.yaml`.
# This file passes Ray's schema, but has not been launched on real MI300 nodes. See docs/cloud.md.
cluster_name: rayreplay
max_workers: 8
upscaling_speed: 8.0  # a replay needs all its nodes at once
idle_timeout_minutes: 5

provider:
  type: azure
  location: eastus2  # a region where you have quota for ND MI300X v5
  resource_group: rayreplay
  cache_stopped_nodes: false  # delete idle workers, disks included

auth:
  ssh_user: ubuntu

# The hosts' own ROCm 6 is too old for CuPy, so Ray runs in a ROCm 7 container.
# Each node builds the image `rayreplay-base` itself, because Ray needs rsync in it before any setup command.
docker:
  image: rayreplay-base
  container_name: rayreplay
  pull_before_run: false
  run_options: ["--ulimit nofile=65536:65536"]
  worker_run_options:
    - --device=/dev/kfd
    - --device=/dev/dri
    - --group-add=video
    - --ipc=host
    - --security-opt seccomp=unconfined
    - --cap-add=IPC_LOCK
    - --ulimit memlock=-1
    - --env ROCM_HOME=/opt/rocm
    - --env LD_LIBRARY_PATH=/opt/rocm/lib  # CuPy's wheel does not look there by itself
    # Ray creates standalone VMs, between which Azure offers no InfiniBand.
    - --env NCCL_IB_DISABLE=1
    - --env NCCL_SOCKET_IFNAME=eth0

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 8}
    node_config:
      azure_arm_parameters:
        vmSize: Standard_D8s_v5
        imagePublisher: microsoft-dsvm
        imageOffer: ubuntu-2204
        imageSku: 2204-gen2
        imageVersion: latest
  mi300x:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 96, GPU: 8}  # stated, so that the autoscaler can start from no worker at all
    node_config:
      azure_arm_parameters:
        vmSize: Standard_ND96isr_MI300X_v5
        imagePublisher: microsoft-dsvm
        imageOffer: ubuntu-hpc
        imageSku: 2404-rocm
        imageVersion: latest
        osDiskSize: 256
        enableAcceleratedNetworking: true
    initialization_commands:
      - &allow_docker sudo usermod -aG docker "$USER"
      - >-
        sudo docker pull rocm/dev-ubuntu-24.04:7.0.2-complete
        && sudo docker tag rocm/dev-ubuntu-24.04:7.0.2-complete rayreplay-os
      - &build_image >-
        printf '%s\n' "FROM rayreplay-os" "ARG DEBIAN_FRONTEND=noninteractive"
        "RUN apt-get update && apt-get install -y python3-venv rsync openssh-client ibverbs-providers"
        "RUN python3 -m venv /opt/venv && echo . /opt/venv/bin/activate >> /etc/profile"
        | sudo docker build -t rayreplay-base -
      # Azure's image loads the GPU driver minutes after boot, and a container sees only the GPUs it starts with.
      - timeout 900 sh -c 'until [ -e /dev/kfd ] && ! pgrep -x modprobe; do sleep 5; done'

# Not the whole checkout: Ray reads every file under a mount, excluded or not.
file_mounts:
  /opt/rayreplay/rayreplay: rayreplay
  /opt/rayreplay/pyproject.toml: pyproject.toml
  /opt/rayreplay/README.md: README.md
rsync_exclude: ["**/__pycache__"]

# The head's. Both images start from Ubuntu 24.04, so the head and the workers have the same Python.
initialization_commands:
  - *allow_docker
  - sudo docker pull ubuntu:24.04 && sudo docker tag ubuntu:24.04 rayreplay-os
  - *build_image

setup_commands:
  - pip install "ray[default,client]==2.61.0" /opt/rayreplay
head_setup_commands:
  - >-
    pip install azure-core==1.35.0 azure-identity==1.23.1 azure-mgmt-compute==35.0.0
    azure-mgmt-network==29.0.0 azure-mgmt-resource==24.0.0 azure-mgmt-resource-deployments==2.0.0
    azure-common==1.1.28 msrest==0.7.1 msrestazure==0.6.4.post1
worker_setup_commands:
  # Ray finds AMD GPUs through amdsmi, which has to be ROCm's own copy.
  - pip install "/opt/rayreplay[rocm]" /opt/rocm/share/amd_smi

# The dashboard and the job API listen on loopback only: reach them with `ray dashboard cluster.yaml`.
head_start_ray_commands:
  - ray stop
  # A worker first pulls a large image, for which Ray would allow half an hour.
  # With gRPC's fork support on, Ray Client connections fail at random: see docs/notebook.md.
  - >-
    RAY_AUTOSCALER_RECONCILE_RAY_INSTALL_STATUS_TIMEOUT_S=3600 GRPC_ENABLE_FORK_SUPPORT=0
    ray start --head --port=6379 --object-manager-port=8076
    --autoscaling-config=~/ray_bootstrap_config.yaml --dashboard-host=127.0.0.1
worker_start_ray_commands:
  - ray stop
  - PATH="$PATH:/opt/rocm/bin" ray start --address="$RAY_HEAD_IP:6379" --object-manager-port=8076
