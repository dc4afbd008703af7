"""The cluster that `sweep run` starts by itself."""

import ipaddress
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import uuid

import psutil
import pytest

from tests.support.servers import ROOT, wait_for

WAITS = """
import time

def main(params, trial):
    open("running", "w").close()
    for step in range(10**6):
        trial.heartbeat(step)
        time.sleep(0.02)
"""


def marked(mark):
    """The processes that descend from a command with this mark in its environment."""
    return [x for x in psutil.process_iter(["environ"]) if (x.info["environ"] or {}).get("SWEEP_TEST_MARK") == mark]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_it_listens_on_loopback_and_leaves_no_process(folder, ending):
    folder.env["SWEEP_TEST_MARK"] = mark = uuid.uuid4().hex
    folder.function(WAITS, resources={"workers": 2, "cpus": 0.5}, tracking=True)
    driver = folder.start("run", "sweep.yaml")
    wait_for((folder.folder / "running").exists, "the trial")
    family = [psutil.Process(driver.pid), *psutil.Process(driver.pid).children(recursive=True)]
    pids = {process.pid for process in family}
    addresses = {x.laddr.ip.removeprefix("::ffff:") for x in psutil.net_connections("inet") if x.pid in pids}
    (temporary,) = {word[:-1] for x in family for word in re.findall(r"/\S*?/sweep-\w{8}/", " ".join(x.cmdline()))}
    assert os.stat(temporary).st_mode & 0o077 == 0
    assert {x.nice() for x in family if "tracking.writer" not in " ".join(x.cmdline())} == {os.nice(0)}
    assert len(family) > 10 and addresses and addresses <= {"127.0.0.1", "::1"}
    os.killpg(driver.pid, ending)
    finished = folder.finish(driver, 130 if ending == signal.SIGINT else -ending)

    def left():
        return [x for x in (*family, *marked(mark)) if x.is_running() and x.status() != psutil.STATUS_ZOMBIE]

    if ending == signal.SIGKILL:
        wait_for(lambda: not left(), "the cluster to end")
    assert not os.path.exists(temporary)
    assert left() == [] and "Traceback" not in finished.err and "raylet" not in finished.out + finished.err


# In every Python. It holds up those whose command line has a word, as a busy machine would.
HOLDS_UP = """
import os, sys, time

if {word!r} in " ".join(sys.orig_argv) and os.environ.get("SWEEP_TEST_MARK"):
    open({folder!r} + "/held", "w").close()
    time.sleep({seconds})
"""
# It makes the start hang in the head itself.
HANGS = """
import sys, time

def hang(event, arguments):
    if event == "subprocess.Popen" and "raylet/raylet" in arguments[0]:
        open({folder!r} + "/held", "w").close()
        time.sleep(600)

sys.addaudithook(hang)
"""


def start_with(folder, site, **values):
    folder.write("site/sitecustomize.py", site.format(folder=str(folder.folder), **values))
    folder.env |= {"SWEEP_TEST_MARK": uuid.uuid4().hex, "PYTHONPATH": f"{folder.folder / 'site'}:{ROOT}"}
    folder.function("def main(params): return 1")
    driver = folder.start("run", "sweep.yaml", "--json")
    wait_for((folder.folder / "held").exists, "the start")
    return driver


def alive(folder):
    return [x for x in marked(folder.env["SWEEP_TEST_MARK"]) if x.is_running() and x.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_start_that_hangs_ends_with_its_driver(folder, ending):
    driver = start_with(folder, HANGS)
    driver.send_signal(ending)
    wait_for(lambda: not alive(folder), "the cluster to end", seconds=30)
    finished = folder.finish(driver, 143 if ending == signal.SIGTERM else -ending)
    assert "Traceback" not in finished.err
    assert ending == signal.SIGKILL or "Interrupted. The same command continues." in finished.err


@pytest.mark.long
def test_agents_that_take_longer_than_ray_would_wait(folder):
    driver = start_with(folder, HOLDS_UP, word="/agent", seconds=40)
    assert folder.finish(driver).trials[0]["score"] == 1


@pytest.mark.long
@pytest.mark.parametrize("name", ["gcs_server", "raylet"])
@pytest.mark.parametrize("fate", ["slow", "dead"])
def test_a_slow_part_of_ray_is_waited_for_and_a_dead_one_named(folder, name, fate):
    driver = start_with(folder, HOLDS_UP, word="cluster.head", seconds=0)
    while not (found := [x for x in psutil.Process(driver.pid).children(recursive=True) if named(x, name)]):
        assert driver.poll() is None
    if fate == "dead":
        found[0].kill()
        assert f"did not start: its {name} ended" in folder.finish(driver, 1).err
    else:
        found[0].suspend()
        time.sleep(40)
        found[0].resume()
        assert folder.finish(driver).trials[0]["score"] == 1
    assert not alive(folder)


def named(process, name):
    try:
        return process.name() == name
    except psutil.Error:
        return False


@pytest.mark.parametrize(("name", "said"), [("raylet", "(the raylet) has died"), ("gcs_server", "(the GCS) has died")])
@pytest.mark.long
def test_rays_own_death_is_explained(folder, name, said):
    (long := folder.folder / ("a long name " * 10)).mkdir()
    folder.env["TMPDIR"] = str(long)
    folder.function(WAITS)
    driver = folder.start("run", "sweep.yaml", "--json")
    wait_for((folder.folder / "running").exists, "the trial")
    next(x for x in psutil.Process(driver.pid).children(recursive=True) if x.name() == name).kill()
    finished = folder.finish(driver, 1)
    assert said in finished.err and "The same command continues" in finished.err and "Traceback" not in finished.err
    assert folder.sweep("results", "sweep.yaml", "--json", status=1).trials[0]["state"] == "paused"


def test_a_wheel_runs_a_sweep_that_never_reaches_for_the_network(folder, tmp_path_factory):
    """Inside a namespace with only loopback, so that an attempt would be seen and would go nowhere."""
    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    if not (shutil.which("strace") and shutil.which("unshare")) or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("needs strace and a network namespace")
    work = tmp_path_factory.mktemp("wheel")
    shutil.copytree(ROOT / "orchestrator", work / "source/orchestrator", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, work / "source")
    install = ["install", "--quiet", "--no-deps", "--no-build-isolation", "--target", work / "site", work / "source"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    folder.env["PYTHONPATH"] = str(work / "site")
    folder.function(
        f"import orchestrator\ndef main(params, trial): return float({str(work)!r} in orchestrator.__file__)",
        tracking=True,
    )
    trace = [*isolated, "strace", "-f", "-qq", "--seccomp-bpf", "-e", "trace=connect,bind,sendto", "-o", work / "trace"]
    assert folder.sweep("run", "sweep.yaml", "--json", prefix=trace).trials[0]["score"] == 1
    text = (work / "trace").read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"(?:::ffff:)?([^"]+)"', text))
    assert (
        addresses
        and all(ipaddress.ip_address(address).is_loopback for address in addresses)
        and "htons(53)" not in text
    )
