"""Several hosts with separate disks. Slow, so `make test-nodes` runs these."""

import json
import os
import sys

import pytest
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID

from orchestrator.core.records import Report
from tests.support import samples, servers
from tests.support.local import run_trial
from tests.support.project import Project

pytestmark = pytest.mark.skipif(not os.environ.get("SWEEP_TEST_NODES"), reason="run `make test-nodes`")

CALLBACK = """
import os, time, orchestrator, pace

class Notes(orchestrator.Callback):
    def after_step(self, trainer):
        print(trainer.trial.id, trainer.step, file=open(os.path.expanduser("~/steps"), "a"), flush=True)
        time.sleep(pace.SECONDS)
"""
SERVERS = """
import pathlib, sys, time
sys.path.insert(0, sys.argv[1])
from tests.support import servers
with servers.s3_server("/mnt/tmp", 8333, sys.argv[2]), servers.mlflow_server("/mnt", 5000):
    pathlib.Path("serving").touch()
    time.sleep(900)
"""


def test_a_trial_spans_two_nodes_and_outlives_one(network, tmp_path):
    head, first, doomed, late = hosts = [network.add() for _ in range(4)]
    for host in hosts:
        host.env |= {**servers.s3_environment(8333, head.address), "MLFLOW_TRACKING_URI": "http://127.0.0.1:5000"}
    head.start(sys.executable, "-c", SERVERS, servers.ROOT, head.address)
    head.start_ray("--head", "--num-cpus=0", "--include-dashboard=false")
    join = [f"--address={head.address}:6379", "--num-cpus=1"]
    for host in (first, doomed):
        host.start_ray(*join)
    project = Project(head.disk)
    spec = samples.gpt(head.disk) | {"train": {"duration": 40, "batch_size": 8, "checkpoint_every": 5}}
    project.write("code/notes.py", CALLBACK)
    project.write("code/pace.py", "SECONDS = 0.2")
    sweep = {"data.train": "text.txt", "data.tokenizer": "char", "train.callbacks.notes.class": "code/notes.py:Notes"}
    sweep |= {"space": {"optimizer.lr": [0.01, 0.02]}, "resources": {"workers": 2, "placement": "spread"}}
    project.write("sweep.yaml", {key: value for key, value in spec.items() if key != "data"} | sweep)
    command = ["python", "-m", "orchestrator", "run", "sweep.yaml", "--json", "--address", f"{head.address}:6379"]
    assert "cannot be seen from 10.77.0." in head.run(*command, check=False).stderr

    servers.wait_for((head.disk / "serving").exists, "S3 and MLflow")
    driver = head.start(
        "sh", "-c", '"$@" > results.json 2> driver.log', "-", *command, f"store=s3://{servers.BUCKET}/x"
    )
    servers.wait_for(
        lambda: len(Project(doomed.disk).lines("steps")) >= 13 or driver.poll() is not None, "training", 300
    )
    doomed.kill()
    late.start_ray(*join)
    assert driver.wait(400) == 0, (head.disk / "driver.log").read_text()
    trials = sorted(
        json.loads((head.disk / "results.json").read_text())["trials"], key=lambda x: x["params"]["optimizer.lr"]
    )
    assert [(trial["state"], trial["attempts"], bool(trial["mlflow_run_id"])) for trial in trials] == [
        ("completed", 2, True),
        ("completed", 1, True),
    ]
    assert 80 <= len(Project(first.disk).lines("steps")) <= 80 + 5 and Project(late.disk).lines("steps")
    for trial in trials:
        undisturbed = run_trial(tmp_path, spec, trial["params"], workers=2)
        assert trial["score"] == pytest.approx(min(x.metrics["eval/loss"] for x in undisturbed.of(Report)), abs=1e-6)


AUTOSCALED = """
import json, subprocess, sys, time, ray

ray.init("auto")
def nodes():
    return sum(node["Alive"] for node in ray.nodes())
command = [sys.executable, "-m", "orchestrator", "run", "sweep.yaml", "--json", "--address", "auto"]
refusal = subprocess.run([*command, "resources.workers=3"], capture_output=True, text=True).stderr
driver, counts = subprocess.Popen(command, stdout=open("results.json", "w")), [nodes()]
while driver.poll() is None:
    if nodes() != counts[-1]:
        counts.append(nodes())
    if max(counts) == 3 and counts[-1] == 2:
        open("release", "w").close()
    time.sleep(0.2)
json.dump({"refusal": refusal, "counts": counts}, open("seen.json", "w"))
"""
BOTH_AT_ONCE = """
import glob, os, time

def main(params, trial):
    open(f"here-{params['x']}", "w").close()
    while len(glob.glob("here-*")) < 2 or (params["x"] and not os.path.exists("release")):
        time.sleep(0.1)
    return float(bool(os.environ["CUDA_VISIBLE_DEVICES"]))
"""


def test_an_autoscaler_adds_nodes_for_waiting_trials_and_takes_idle_ones_back(network):
    """Ray's own autoscaler, with the provider that starts each node as processes on the same host."""
    host = network.add()
    host.env |= {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    host.env |= {"RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_NODE_ID}
    host.env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"], host.address = "0", "127.0.0.1"
    provider = {
        "type": "external",
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "launch_multiple": True,
    }
    provider |= {"disable_launch_config_check": True, "head_node_id": FAKE_HEAD_NODE_ID}
    kinds = {"ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0}}
    kinds["gpu"] = {"resources": {"CPU": 1, "GPU": 1}, "node_config": {}, "min_workers": 0, "max_workers": 2}
    config = {"cluster_name": "fake", "max_workers": 2, "provider": provider, "available_node_types": kinds, "auth": {}}
    config |= {"head_node_type": "ray.head.default", "idle_timeout_minutes": 0.1, "upscaling_speed": 1.0, "docker": {}}
    config |= {
        f"{name}_commands": []
        for name in ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
    }
    config |= {
        "file_mounts": {},
        "cluster_synced_files": [],
        "file_mounts_sync_continuously": False,
        "rsync_exclude": [],
        "rsync_filter": [],
    }
    project = Project(host.disk)
    project.write("ray_bootstrap_config.yaml", config)
    resources = {"env": {"PYTHONPATH": str(servers.ROOT / "tests/support/pretend_gpu")}}
    project.function(BOTH_AT_ONCE, space={"params.x": [0, 1]}, limits={"trial_time": "200s"}, resources=resources)
    host.start_ray(
        "--head", "--num-cpus=0", "--include-dashboard=false", "--autoscaling-config=/mnt/ray_bootstrap_config.yaml"
    )
    host.run("python", "-c", AUTOSCALED)
    seen = json.loads((host.disk / "seen.json").read_text())
    assert "could start 2 nodes with 1 CPU, 1 GPU" in seen["refusal"]
    assert seen["counts"][0] == 1 and seen["counts"][seen["counts"].index(3) + 1] == 2
    assert [(x["state"], x["score"]) for x in json.loads((host.disk / "results.json").read_text())["trials"]] == [
        ("completed", 1)
    ] * 2
