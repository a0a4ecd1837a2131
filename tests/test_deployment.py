"""The cluster files, checked offline. No cloud provider is constructed."""

import json
import os
import subprocess
from pathlib import Path

import jsonschema
import pytest
import ray
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

ROOT = Path(__file__).parent.parent


@pytest.fixture
def config():
    return yaml.safe_load((ROOT / "cluster.yaml").read_text())


def test_cluster_yaml_passes_rays_schema(config):
    validate_config(prepare_config(config))
    with pytest.raises(jsonschema.ValidationError):
        validate_config(prepare_config(config | {"max_worker": 1}))


def test_cluster_yaml_uses_only_parameters_of_rays_azure_template(config):
    if tuple(map(int, ray.__version__.split(".")[:2])) < (2, 61):
        pytest.skip("cluster.yaml is written for Ray 2.61")
    template = Path(ray.__file__).parent / "autoscaler/_private/_azure/azure-vm-template.json"
    known = json.loads(template.read_text())["parameters"].keys()
    for node in config["available_node_types"].values():
        assert node["node_config"]["azure_arm_parameters"].keys() <= known


def test_cluster_yaml_inherits_no_command_and_keeps_the_dashboard_private(config):
    commands = {key: value for key, value in prepare_config(config).items() if key.endswith("_commands")}
    text = json.dumps(commands)
    assert "conda" not in text
    assert "0.0.0.0" not in text
    assert "--dashboard-host=127.0.0.1" in text
    commands["worker"] = config["available_node_types"]["mi300x"]["initialization_commands"]
    for command in (command for listed in commands.values() for command in listed):
        subprocess.run(["bash", "-n"], input=command, text=True, check=True, timeout=30)  # syntax only


def test_both_clusters_start_from_no_gpu(config):
    worker = config["available_node_types"]["mi300x"]
    assert (worker["min_workers"], worker["resources"]["GPU"]) == (0, 8)
    kuberay = yaml.safe_load((ROOT / "examples/kuberay/raycluster.yaml").read_text())["spec"]
    (group,) = kuberay["workerGroupSpecs"]
    (container,) = group["template"]["spec"]["containers"]
    assert kuberay["enableInTreeAutoscaling"]
    assert kuberay["authOptions"] == {"mode": "token"}
    assert (group["minReplicas"], container["resources"]["limits"]["amd.com/gpu"]) == (0, "8")


def test_a_worker_gets_rocm_whenever_its_driver_comes_up(config):
    worker = config["available_node_types"]["mi300x"]["initialization_commands"]
    _, pull, build, wait = worker
    assert "pull rocm/" in pull
    assert "/dev/kfd" in wait and "/dev/kfd" not in pull + build
    assert build in config["initialization_commands"]
    assert f"docker build -t {config['docker']['image']} " in build


def test_the_slurm_example_starts_ray_on_each_node_and_keeps_the_exit_status(tmp_path):
    stand_ins = {
        "scontrol": "printf 'a\\nb\\n'",
        "srun": 'export HOST=${3#*=} ROCR_VISIBLE_DEVICES=0; shift 4; exec "$@"',
        "ray": 'echo "$HOST $* ${ROCR_VISIBLE_DEVICES-unmasked} $RAY_AUTH_TOKEN" >>started; exec sleep 60',
        "python": '[ "$1" = -c ] && echo token || until [ "$(wc -l <started)" -ge "$3" ]; do sleep .1; done',
        "rayreplay": 'echo "$RAY_ADDRESS $*"; exit 1',
    }
    for name, script in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "started").touch()
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_NODELIST": "a,b"}
    command = ["bash", ROOT / "examples/slurm/replay.sbatch", "run", "trace.log"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=30)
    assert (done.returncode, done.stdout) == (1, "a:6379 run trace.log\n"), done.stderr
    assert (tmp_path / "started").read_text().splitlines() == [
        "a start --block --head --port=6379 --include-dashboard=false unmasked token",
        "b start --block --address=a:6379 unmasked token",
    ]


def test_the_mounted_files_are_what_the_package_is_built_from(config):
    tomllib = pytest.importorskip("tomllib", reason="it comes with Python 3.11")
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = settings["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    needed = ["pyproject.toml", settings["project"]["readme"], *packages]
    assert config["file_mounts"] == {f"/opt/rayreplay/{name}": name for name in needed}
