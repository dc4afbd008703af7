import json
import os
import re
import signal

import pytest
import yaml

from tests.support import servers
from tests.support.hosts import RAY
from tests.support.project import Project

pytestmark = pytest.mark.skipif(not os.environ.get("SWEEP_TEST_NODES"), reason="run `make test-nodes`")
COUNTS = """
import os, ray, time

def main(params, trial):
    step = int((trial.checkpoint / "step").read_text()) if trial.checkpoint else 0
    while not os.path.exists("release"):
        step += 1
        print(ray.get_runtime_context().get_node_id(), step, file=open("steps", "a"), flush=True)
        trial.log({"lr": 1}, step)
        trial.heartbeat(step, lambda folder: (folder / "step").write_text(str(step)), due=False)
        time.sleep(0.05)
    return step
"""


def test_a_drained_node_loses_no_step_and_no_retry(network):
    """First by the command that cluster.yaml runs on a spot notice, and then by SIGTERM, as Kubernetes ends a pod."""
    host = network.add()
    project, address = Project(host.disk), f"{host.address}:6379"
    host.start_ray("--head", "--num-cpus=0", "--include-dashboard=false")

    def add_node():
        options = f"--address={address}", "--num-cpus=1", "--object-store-memory=100000000"
        return host.start(RAY, "start", "--block", f"--node-ip-address={host.address}", *options)

    def nodes(count):
        servers.wait_for(lambda: len({x.split()[0] for x in project.lines("steps")}) == count, f"node {count}")
        return project.lines("steps")[-1].split()[0]

    add_node()
    servers.wait_for(lambda: (host.disk / "log").read_text().count("Ray runtime started") == 2, "the first node")
    project.function(COUNTS, limits={"retries": 0})
    driver = host.start("sh", "-c", f"python -m orchestrator run sweep.yaml --json --address {address} > results.json")
    watcher = "".join(yaml.safe_load((servers.ROOT / "cluster.yaml").read_text())["worker_start_ray_commands"])
    command = re.search(r"ray drain-node.*seconds \d+", watcher)[0].replace("$RAY_HEAD_IP", host.address)
    host.run("sh", "-c", f"{command} --node-id {nodes(1)}")
    second = add_node()
    nodes(2)
    second.send_signal(signal.SIGTERM)
    add_node()
    nodes(3)
    project.write("release", "")
    assert driver.wait(120) == 0, (host.disk / "log").read_text()
    (trial,) = json.loads((host.disk / "results.json").read_text())["trials"]
    assert [int(x.split()[1]) for x in project.lines("steps")] == list(range(1, int(trial["score"]) + 1))
    assert (trial["state"], trial["attempts"]) == ("completed", 3)
