"""Real sweeps and other Ray work on the tests' cluster of four CPUs."""

import os
import subprocess
import sys

import psutil
import pytest

from tests.support.project import PATIENCE, Project
from tests.support.servers import wait_for

STEPPING = """
import os, time

def main(params, trial):
    step = int((trial.checkpoint / "step").read_text()) if trial.checkpoint else 0
    while not os.path.exists("release"):
        step += 1
        if trial.rank == 0:
            print(params["x"], step, os.getpid(), file=open("steps", "a"), flush=True)
        time.sleep(0.1)
        trial.heartbeat(step)  # a pause here would lose the steps since the last save
        trial.heartbeat(step, lambda folder: (folder / "step").write_text(str(step)), due=False)
    return {"loss": params["x"]}
"""
OTHER_WORK = """
import time, ray
ray.init()

def waiting_groups():
    return [group for group in ray.util.placement_group_table().values() if group["state"] == "PENDING"]

def wait_until(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)

whole_cluster = ray.util.placement_group([{"CPU": 1}] * 4)
assert whole_cluster.wait(100)
wide_task = ray.remote(num_cpus=4)(lambda: time.sleep(1)).remote()
wait_until(waiting_groups)  # this work is over its share, so the sweep queues for what it will free
ray.util.remove_placement_group(whole_cluster)
ray.get(wide_task, timeout=100)
"""


def workers(project):
    """The processes that have taken a step and are still alive."""
    pids = {int(line.split()[2]) for line in project.lines("steps")}
    return {pid for pid in pids if psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE}


@pytest.fixture
def first(project):
    project.function(STEPPING, space={"params.x": [0, 1, 2, 3]}, limits={"retries": 0})
    project.driver = project.start("run", "sweep.yaml", "--json")
    wait_for(lambda: len(workers(project)) == 4, "the whole cluster")
    return project


def assert_no_step_was_repeated(project):
    project.write("release", "")
    ended = project.finish(project.driver)
    assert [trial["state"] for trial in ended.trials] == ["completed"] * 4
    steps = [tuple(line.split()[:2]) for line in project.lines("steps")]
    assert len(steps) == len(set(steps))
    return ended


def test_a_second_sweep_gets_its_share_which_lapses_when_it_is_killed(first):
    second = Project(first.folder / "second", env=first.env, children=first.children)
    second.function(STEPPING, name="second", space={"params.x": [0, 1, 2, 3]}, resources={"priority": 3})
    driver = second.start("run", "sweep.yaml")
    wait_for(lambda: len(workers(second)) == 3, "the second sweep's share")
    (kept,) = workers(first)
    driver.kill()
    wait_for(lambda: len(workers(first)) == 4, "the whole cluster again")
    assert kept in workers(first)
    assert "Making room for the sweep second" in assert_no_step_was_repeated(first).err
    assert "holds 4 CPU. At resources.priority 3, this sweep's share will be 3 CPU." in driver.communicate()[1]


@pytest.mark.long
def test_a_sweep_makes_room_for_other_ray_work(first):
    subprocess.run([sys.executable, "-c", OTHER_WORK], env=os.environ | first.env, check=True, timeout=PATIENCE)
    wait_for(lambda: len(workers(first)) == 4, "the whole cluster again")
    assert "Making room for other Ray work" in assert_no_step_was_repeated(first).err
