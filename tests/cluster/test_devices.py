"""Ray schedules on what a node declares, so a CPU node can test the placement of accelerators."""

import contextlib
import json

import pytest

from orchestrator.cluster.embedded import EmbeddedCluster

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


@pytest.fixture(scope="module")
def declared():
    resources = {"CPU": 16, "GPU": 2, "neuron_cores": 8, "accelerator_type:L4": 1}
    with contextlib.closing(EmbeddedCluster(["torch"], resources=resources)) as cluster:
        yield cluster.wait()["address"]


@pytest.mark.parametrize(
    ("resources", "params", "processes", "sharing"),
    [
        ({"accelerator_type": "L4"}, GPU, 2, 1),
        ({"accelerator": "gpu", "devices": 0.5}, GPU, 4, 2),
        ({"accelerator": "trainium", "workers": 2, "devices": 2}, NEURON, 4, 1),
    ],
)
def test_trials_get_devices_of_their_own(folder, declared, resources, params, processes, sharing):
    folder.function(
        FUNCTION,
        params={**params, "together": processes, "x": 0},
        space={"params.x": list(range(6))},
        resources=resources,
    )
    finished = folder.run("--address", declared, "limits.trial_time=90s")
    assert [trial["state"] for trial in finished.trials] == ["completed"] * 6 and "train on the CPU" in finished.err
    seen = [json.loads(line) for line in folder.lines("seen")]
    held = [device for own in {worker["pid"]: worker["own"] for worker in seen}.values() for device in own]
    assert len({worker["pid"] for worker in seen}) == processes and {held.count(device) for device in held} == {sharing}
    for worker in seen:
        assert worker["visible"] == sorted(
            device for other in seen if other["trial"] == worker["trial"] for device in other["own"]
        )
        assert worker["local"] == str(worker["rank"])


def test_a_type_that_the_cluster_lacks_is_refused(folder, declared):
    folder.function("def main(params, trial): return 1", resources={"accelerator_type": "H100"})
    error = folder.run("--address", declared, status=2).err
    assert "type H100" in error and "type L4" in error
