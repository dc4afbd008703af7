"""Ray schedules on what a node declares, so a CPU node can test the placement of accelerators."""

import contextlib
import json

import pytest

from orchestrator.cluster.embedded import EmbeddedCluster
from orchestrator.training.devices import DEVICES
from tests.support import samples
from tests.support.servers import ROOT

FUNCTION = """
import json, os, time, ray

def main(params, trial):
    own = ray.get_runtime_context().get_accelerator_ids()[params["resource"]]
    seen = {"trial": trial.id, "pid": os.getpid(), "own": list(map(str, own)), "visible": os.environ[params["variable"]].split(",")}
    print(json.dumps({**seen, "local": os.environ["LOCAL_RANK"], "rank": trial.rank}), file=open("seen", "a"), flush=True)
    while len(open("seen").readlines()) < params["together"]:
        time.sleep(0.05)
    time.sleep(0.5)
    return 1
"""
GPU = {"resource": "GPU", "variable": "CUDA_VISIBLE_DEVICES"}
NEURON = {"resource": "neuron_cores", "variable": "NEURON_RT_VISIBLE_CORES"}
STAND_INS = {"GPU": "tests/support/pretend_gpu", "neuron_cores": "tests/support/neuron"}
COUNTS_VISIBLE_GPUS = """
import os

def main(params, trial):
    assert os.environ.get("HIP_VISIBLE_DEVICES", "") == ""
    return len(os.environ.get("CUDA_VISIBLE_DEVICES", "all"))

if __name__ == "__main__":
    print(f"loss={main({}, None)}")
"""
without_gpu = pytest.mark.skipif(DEVICES["gpu"].available(), reason="torch can use a GPU here")


@pytest.fixture(scope="module")
def declared():
    resources = {"CPU": 16, "GPU": 2, "neuron_cores": 8, "accelerator_type:L4": 1}
    with contextlib.closing(EmbeddedCluster(["torch"], resources=resources)) as cluster:
        yield cluster.wait()["address"]


@pytest.mark.parametrize(
    ("resources", "params", "processes", "sharing"),
    [
        pytest.param({"accelerator_type": "L4"}, GPU, 2, 1, marks=pytest.mark.long),
        ({"accelerator": "gpu", "devices": 0.5}, GPU, 4, 2),
        pytest.param({"accelerator": "trainium", "workers": 2, "devices": 2}, NEURON, 4, 1, marks=pytest.mark.long),
    ],
)
def test_trials_get_devices_of_their_own(folder, declared, resources, params, processes, sharing):
    folder.function(
        FUNCTION,
        params={**params, "together": processes, "x": 0},
        space={"params.x": list(range(6))},
        resources={**resources, "env": {"PYTHONPATH": str(ROOT / STAND_INS[params["resource"]])}},
    )
    finished = folder.run("--address", declared, "limits.trial_time=90s")
    assert [trial["state"] for trial in finished.trials] == ["completed"] * 6
    seen = [json.loads(line) for line in folder.lines("seen")]
    held = [device for own in {worker["pid"]: worker["own"] for worker in seen}.values() for device in own]
    assert len({worker["pid"] for worker in seen}) == processes and {held.count(device) for device in held} == {sharing}
    for worker in seen:
        on_node = sorted(device for other in seen if other["trial"] == worker["trial"] for device in other["own"])
        assert worker["visible"] == (worker["own"][:1] if params["resource"] == "neuron_cores" else on_node)
        assert worker["local"] == str(worker["rank"])


def test_a_type_that_the_cluster_lacks_is_refused(folder, declared):
    folder.function("def main(params, trial): return 1", resources={"accelerator_type": "H100"})
    error = folder.run("--address", declared, status=2).err
    assert "type H100" in error and "type L4" in error


def script(folder, source, **resources):
    folder.write("train.py", source)
    base = {"recipe": "script", "command": ["python", "train.py"], "objective": {"minimize": "loss"}, "tracking": False}
    folder.write("sweep.yaml", {**base, "resources": resources})


@pytest.mark.parametrize(("devices", "local_ranks"), [(0.5, ["0", "0"]), (1, ["0", "1"])])
def test_a_scripts_local_rank_is_a_gpu_that_it_sees(folder, declared, devices, local_ranks):
    source = """
    import os
    print(os.environ["LOCAL_RANK"], os.environ["CUDA_VISIBLE_DEVICES"], file=open("seen", "a"), flush=True)
    print("loss=1")
    """
    script(folder, source, accelerator="gpu", workers=2, devices=devices)
    finished = folder.run("--address", declared)
    seen = sorted(line.split() for line in folder.lines("seen"))
    assert [rank for rank, _ in seen] == local_ranks and all(int(x) < len(gpus.split(",")) for x, gpus in seen)
    assert ("NCCL refuses" in finished.err) == (devices < 1)
    assert finished.err.count("own torch cannot use") == (not DEVICES["gpu"].available())


@without_gpu
@pytest.mark.parametrize("resources", [{"accelerator": "auto"}, {"accelerator": "gpu", "workers": 2}])
def test_a_gpu_that_torch_cannot_use_stops_the_sweep_before_any_trial(folder, declared, resources):
    source = "def main(params, trial): return print(file=open('ran', 'a')) or 1"
    folder.function(source, space={"params.x": [1, 2, 3]}, resources=resources)
    error = folder.run("--address", declared, status=1).err
    assert "torch cannot use the gpu" in error and "resources.accelerator: cpu" in error
    assert "Traceback" not in error and not folder.lines("ran")


@without_gpu
def test_debug_does_not_fall_back_on_the_cpu(folder):
    folder.function("def main(params, trial): return 1", resources={"accelerator": "gpu"})
    finished = folder.sweep("debug", "sweep.yaml", status=None)
    assert finished.status == 1 and "torch cannot use the gpu" in finished.err


@pytest.mark.parametrize("recipe", ["function", "script"])
@pytest.mark.parametrize(("env", "visible"), [({}, 0), ({"CUDA_VISIBLE_DEVICES": "1"}, 1)])
def test_a_cpu_trial_sees_only_the_gpus_that_its_spec_names(folder, declared, recipe, env, visible):
    if recipe == "script":
        script(folder, COUNTS_VISIBLE_GPUS, accelerator="cpu", env=env)
    else:
        folder.function(COUNTS_VISIBLE_GPUS, resources={"accelerator": "cpu", "env": env})
    assert [trial["score"] for trial in folder.run("--address", declared).trials] == [visible]
    assert f"Score: loss = {visible}" in folder.sweep("debug", "sweep.yaml").out


@pytest.fixture
def neuron(tmp_path):
    """Resources whose workers have the stand-in for TorchNeuron."""
    variables = {"PYTHONPATH": str(ROOT / "tests/support/neuron"), "NEURON_STANDIN_LOCKS": str(tmp_path)}
    return {"accelerator": "trainium", "env": variables | {"XDG_CACHE_HOME": str(tmp_path / "cache")}}


def test_trainium_workers_start_train_and_keep_their_graphs(folder, declared, neuron):
    spec = samples.gpt(folder.folder) | {"tracking": False, "resources": {**neuron, "workers": 2}}
    folder.write("sweep.yaml", spec)
    (trial,) = folder.run("--address", declared).trials
    assert (trial["state"], trial["device"], trial["precision"]) == ("completed", "trainium", "bf16")
    assert any((folder.folder / "runs").rglob("*.neff"))


def test_a_worker_leaves_its_neuron_core_to_its_script(folder, declared, neuron):
    source = """
    import torch, torch.distributed as dist
    dist.init_process_group("neuron")
    dist.all_reduce(total := torch.ones(1, device="neuron"))
    print(f"loss={total.item()}")
    """
    script(folder, source, **neuron, workers=2)
    assert [(x["score"], x["device"]) for x in folder.run("--address", declared).trials] == [(2, "trainium")]


@without_gpu
def test_the_doctor_says_when_torch_cannot_use_the_gpu(folder, declared):
    checks = folder.sweep("doctor", "--json", "--address", declared, "tracking=false", status=1).json["checks"]
    (failed,) = [check for check in checks if check["status"] == "failed"]
    assert "torch cannot use the gpu" in failed["detail"] and "nvidia-smi" in failed["advice"]
