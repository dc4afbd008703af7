"""On a real cluster with a declared GPU, data is prepared before that GPU is taken."""

import contextlib
import json
import os
import signal
import sys

import psutil
import pytest

from orchestrator.cluster.embedded import LOOPBACK_ENV, EmbeddedCluster
from orchestrator.core.records import Report
from tests.support import samples
from tests.support.local import run_trial
from tests.support.servers import ROOT, process, wait_for

# Every worker imports this at its start. It notes each chunk that is encoded, and is slow while the file `slow` exists.
WATCHER = """
import os, runpy, time

runpy.run_path({pretend_gpu!r})

def watch():
    from orchestrator.recipes.gpt import tokenizing
    from orchestrator.training import chunk_parts, chunks

    chunk_parts.PART_SECONDS = 0.3
    chunks.PROGRESS_EVERY = 0.3
    chunks.usable_cores = lambda: 2
    tokenizing.CHARACTERS_PER_CHUNK = 1
    encode = tokenizing._encode_chunk

    def noting(encoder, pieces):
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
        if not gpus and os.path.exists("no-library"):
            raise ImportError("No module named tokenizers")
        print(os.getpid(), pieces[0].text.split()[0], gpus or "none", file=open("encoded", "a"), flush=True)
        time.sleep(0.2 * os.path.exists("slow"))
        return encode(encoder, pieces)

    tokenizing._encode_chunk = noting

if os.environ.get("RAY_JOB_ID") and os.environ.get("SWEEP_FORK_SERVER"):
    watch()
"""
TWO_NODES = """
import os, pathlib, time
from ray.cluster_utils import Cluster

small = {"object_store_memory": 10**8, "node_ip_address": "127.0.0.1"}
cluster = Cluster()
cluster.add_node(num_cpus=1, num_gpus=1, include_dashboard=False, **small)
large = cluster.add_node(num_cpus=8, **small)
print(cluster.address, file=open("address", "w"), flush=True)
while not os.path.exists("lose"):
    time.sleep(0.1)
cluster.remove_node(large, allow_graceful=False)
time.sleep(600)
"""
ROWS = 400


@pytest.fixture(scope="module")
def declared():
    with contextlib.closing(EmbeddedCluster(["torch"], resources={"CPU": 2, "GPU": 1})) as cluster:
        yield cluster.wait()["address"]


@pytest.fixture
def spec(folder):
    pretend_gpu = str(ROOT / "tests/support/pretend_gpu/sitecustomize.py")
    folder.write("site/sitecustomize.py", WATCHER.format(pretend_gpu=pretend_gpu))
    rows = folder.write("rows.jsonl", "".join(json.dumps({"text": f"{row} is a row"}) + "\n" for row in range(ROWS)))
    spec = samples.gpt(folder.folder)
    spec["data"]["train"] = str(rows)
    environment = {"PYTHONPATH": str(folder.folder / "site")}
    folder.write("sweep.yaml", {**spec, "tracking": False, "resources": {"env": environment}})
    return spec


def encoded(folder):
    return [line.split() for line in folder.lines("encoded")]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.long
def test_a_preparation_outlives_an_interrupt_and_a_kill(folder, declared, spec):
    slow = folder.write("slow", "")
    for ending in (signal.SIGINT, signal.SIGKILL):
        enough = len(encoded(folder)) + 30
        driver = folder.start("run", "sweep.yaml", "--address", declared)
        wait_for(lambda enough=enough, driver=driver: len(encoded(folder)) >= enough or driver.poll(), "chunks")
        driver.send_signal(ending)
        assert "Preparing the data (train): " in folder.finish(driver, status=None).err
        wait_for(lambda: all(is_gone(int(pid)) for pid, _, _ in encoded(folder)), "the end of its processes")
        assert len(encoded(folder)) < ROWS
        assert not [log for log in folder.folder.rglob("logs/*.log") if "Starting group" in log.read_text()]
    slow.unlink()
    [trial] = folder.run("--address", declared).trials
    assert {gpus for _, _, gpus in encoded(folder)} == {"none"}
    assert [row for _, row, _ in encoded(folder)].count("0") == 1
    assert not [*folder.folder.rglob(".building-*"), *folder.folder.rglob("unfinished")]
    (folder.folder / "local").mkdir()
    [*_, report] = run_trial(folder.folder / "local", spec).of(Report)
    assert trial["metrics"]["eval/loss"] == pytest.approx(report.metrics["eval/loss"], abs=1e-6)
    assert "Preparing the data" not in folder.run("--address", declared, "optimizer.lr=0.02").err


@pytest.mark.long
def test_a_preparation_outlives_the_largest_node(folder, spec, s3):
    slow = folder.write("slow", "")
    folder.env |= LOOPBACK_ENV
    options = {"cwd": folder.folder, "env": os.environ | LOOPBACK_ENV}
    with process([sys.executable, "-c", TWO_NODES], folder.folder / "ray.log", **options):
        [address] = wait_for(lambda: folder.lines("address"), "the cluster")
        driver = folder.start("run", "sweep.yaml", "--json", "--address", address, f"store={s3}")
        wait_for(lambda: len(encoded(folder)) >= 30 or driver.poll(), "chunks")
        first_process = int(encoded(folder)[0][0])
        folder.write("lose", "")
        wait_for(lambda: is_gone(first_process), "the end of its process")
        slow.unlink()
        assert [trial["state"] for trial in folder.finish(driver).trials] == ["completed"]
    assert {gpus for _, _, gpus in encoded(folder)} == {"none"}
    assert [row for _, row, _ in encoded(folder)].count("0") == 1


def test_a_bad_row_takes_no_gpu(folder, declared, spec):
    with open(spec["data"]["train"], "a") as file:
        file.write('{"text": ["a list"]}\n')
    finished = folder.run("--address", declared, status=None)
    assert finished.status and [trial["state"] for trial in finished.trials] == ["failed"]
    assert f"rows.jsonl:{ROWS + 1}: this row's text is a list" in finished.err
    assert not [log for log in folder.folder.rglob("logs/*.log") if "Starting group" in log.read_text()]


def test_the_trial_prepares_what_the_task_cannot(folder, declared, spec):
    folder.write("no-library", "")
    finished = folder.run("--address", declared)
    assert "so the trial prepares it. ImportError: No module named tokenizers" in finished.err
    assert [trial["state"] for trial in finished.trials] == ["completed"]
    assert {gpus for _, _, gpus in encoded(folder)} == {"0"}
