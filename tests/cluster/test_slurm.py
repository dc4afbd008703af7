"""`sweep slurm`. Jobs on a real Slurm take minutes, so `make test-slurm` runs those."""

import json
import os
import re
import shlex
import subprocess

import pytest

from orchestrator.cluster.slurm_time import parse_duration
from orchestrator.commands import slurm as slurm_script
from orchestrator.core.errors import SpecError
from orchestrator.spec.loading import load
from tests.support import samples, servers, slurm
from tests.support.project import Project

real = pytest.mark.skipif(not os.environ.get("SWEEP_TEST_SLURM"), reason="run `make test-slurm`")
SLOW = """
import os, time, orchestrator

class Slow(orchestrator.Callback):
    def after_step(self, trainer):
        if "SLURM_JOB_ID" in os.environ:
            print(trainer.trial.id, trainer.trial.rank, trainer.step, os.environ["SLURMD_NODENAME"], file=open(LOG, "a"), flush=True)
            time.sleep(1)
"""


def directives(folder, *options, **keys):
    text = slurm_script.script(load(folder.function("def main(params): pass", **keys)), ["sweep.yaml"], options)
    return re.findall(r"^#SBATCH (.*)", text, re.MULTILINE)


@pytest.mark.parametrize(
    ("time", "seconds"),
    [
        ("90", 5400),
        ("2:30", 150),
        ("4:00:00", 14400),
        ("2-0", 172800),
        ("1-2:03", 93780),
        ("0-0:0:9\n", 9),
        ("UNLIMITED", None),
    ],
)
def test_slurms_times(time, seconds):
    assert parse_duration(time) == seconds


@pytest.mark.parametrize(
    ("options", "added"),
    [
        ("", "--ntasks=4 --cpus-per-task=3 --gpus-per-task=1"),
        ("--nodes=2", "--ntasks-per-node=2 --cpus-per-task=3 --gpus-per-task=1"),
        ("-n8", "--cpus-per-task=3 --gpus-per-task=1"),
        ("--exclusive", "--gpus=4"),
        ("--gres=gpu:8", "--cpus-per-gpu=3"),
        ("-G8 -c64", ""),
    ],
)
def test_what_the_options_leave_open_is_sized_for_one_trial(folder, options, added):
    resources = {"workers": 4, "cpus": 3, "accelerator": "gpu", "memory": "3GiB"}
    found = directives(folder, *options.split(), resources=resources)
    assert found[3:] == ["--signal=B:USR1@300", "--mem-per-cpu=1024M", *added.split(), *options.split()]


def test_a_short_limit_shortens_the_margin(folder):
    given = directives(folder, "--", "-c", "2", "-t8", "--comment=it's #1")
    assert given[3:] == ["--signal=B:USR1@120", "-c 2", "-t8", '"--comment=it\'s #1"']


@pytest.mark.parametrize(
    "options",
    [
        ["--comment=a\nrm -r x"],
        ["--exclusive", "optimizer.lr=1"],
        ["--time", "4h"],
        ["--signal=USR1@9"],
        ["--array=0-3"],
    ],
)
def test_what_is_no_option_or_would_defeat_the_script_is_refused(folder, options):
    with pytest.raises(SpecError, match="sbatch"):
        directives(folder, *options)


def test_the_command_keeps_text_as_text(folder):
    folder.function("def main(params): pass", params={"x": ""})
    text = folder.sweep("slurm", "sweep.yaml", "params.x=$(touch hit); 'b'", "-phigh", "--time", "1-0").out
    assert "#SBATCH -phigh\n#SBATCH --time 1-0\n" in text
    assert shlex.split(text.splitlines()[-1])[-2:] == ["sweep.yaml", "params.x=$(touch hit); 'b'"]
    done = subprocess.run(["bash"], input=text, capture_output=True, text=True)
    assert "Give it to sbatch" in done.stderr and not (folder.folder / "hit").exists()


@pytest.fixture
def submit(network, tmp_path):
    """Runs a job in a folder that all nodes share, to its end. Gives what Slurm says of it, and its output."""
    assert slurm.installed(), "Install Debian's slurmctld, slurmd, slurm-client and munge."
    host = slurm.start(network, tmp_path / "slurm")

    def run(project, *options, command=()):
        project.write("job.sh", project.sweep("slurm", "sweep.yaml", *options).out)
        job = host.run(
            "sbatch", "--parsable", f"--chdir={project.folder}", project.folder / "job.sh", *command
        ).stdout.strip()
        servers.wait_for(lambda: not host.run("squeue", "--noheader").stdout, "the job", 800)
        facts = dict(re.findall(r"(\w+)=(\S*)", host.run("scontrol", "show", "job", job).stdout))
        assert not [x for own in network.hosts for x in (own.disk / "tmp").glob("sweep-*/")]
        return facts, (project.folder / f"slurm-{job}.out").read_text()

    return run


@real
@pytest.mark.timeout(1000)
@pytest.mark.parametrize("nodes", [1, 2])
def test_a_sweep_outlives_its_time_limit(submit, tmp_path, nodes):
    (project := Project(tmp_path / "project")).folder.mkdir()
    project.write("slow.py", SLOW.replace("LOG", repr(str(project.folder / "steps"))))
    spec = samples.gpt(project.folder) | {"train": {"duration": 55, "batch_size": 8}, "model.dropout": 0.1}
    spec |= {"train.callbacks.slow.class": "slow.py:Slow", "space": {"optimizer.lr": [0.01, 0.02]}}
    project.write("sweep.yaml", spec | {"resources": {"workers": 2, "accelerator": "cpu"}})
    facts, output = submit(project, f"--nodes={nodes}", "--ntasks=2", "--time=2")
    assert (facts["JobState"], facts["ExitCode"]) == ("COMPLETED", "0:0") and int(facts["Restarts"]) > 0, output
    steps = [line.split() for line in project.lines("steps")]
    assert len(steps) == len({tuple(x[:3]) for x in steps}) == 2 * 2 * 55 and len({x[3] for x in steps}) == nodes
    found = project.sweep("results", "sweep.yaml", "--json").trials
    expected = project.run("store=undisturbed", "tracking=false").trials
    assert [(x["id"], x["metrics"]) for x in found] == [(x["id"], x["metrics"]) for x in expected]
    assert max(x["attempts"] for x in found) > 1


@real
@pytest.mark.timeout(1000)
def test_one_long_trial_ends_by_itself_after_four_jobs(submit, tmp_path):
    (project := Project(tmp_path / "project")).folder.mkdir()
    source = """
    import os, time

    def main(params, trial):
        job = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        step = int((trial.checkpoint / "step").read_text()) if trial.checkpoint else 0
        while True:  # only the fourth job lets it end, however fast the machine is
            step += 1
            time.sleep(0.5)
            print(job, step, file=open("steps", "a"), flush=True)
            trial.report({"loss": 1 / step}, save=lambda folder: (folder / "step").write_text(str(step)))
            if job == 3:
                return
    """
    project.function(source)
    facts, output = submit(project, "--time=2", "--signal=B:USR1@30")
    assert (facts["JobState"], facts["ExitCode"], facts["Restarts"]) == ("COMPLETED", "0:0", "3"), output
    jobs, steps = zip(*(map(int, line.split()) for line in project.lines("steps")), strict=True)
    assert set(jobs) == {0, 1, 2, 3} and steps == tuple(range(1, len(steps) + 1))
    (trial,) = project.sweep("results", "sweep.yaml", "--json").trials
    assert (trial["state"], trial["attempts"]) == ("completed", 4)


@real
@pytest.mark.timeout(1000)
def test_a_job_that_gets_no_further_is_not_requeued_for_ever(submit, tmp_path):
    (project := Project(tmp_path / "project")).folder.mkdir()
    project.function("import time\ndef main(params, trial): time.sleep(600)")
    facts, output = submit(project, "--time=1")
    assert (facts["JobState"], facts["Restarts"]) == ("FAILED", "1") and "Raise --time" in output


@real
def test_ray_has_what_was_allotted_on_every_node(submit, tmp_path):
    (project := Project(tmp_path / "project")).folder.mkdir()
    source = """
    import json, os, psutil, ray
    from lightning.fabric.plugins.environments import SLURMEnvironment

    def given():  # Ray finds no real GPU, so this reads which ones Slurm has given to the node's raylet
        raylets = (x for x in psutil.process_iter() if x.name() == "raylet" and x.status() != "zombie")
        return [x.environ()["CUDA_VISIBLE_DEVICES"] for x in raylets if x.environ().get("SLURM_CONF") == os.environ["SLURM_CONF"]]

    def main(params, trial):
        assert not SLURMEnvironment.detect()
        json.dump([[x["Resources"]["CPU"] for x in ray.nodes()], given(), os.environ["HOME"]], open("seen", "w"))
        return 1
    """
    project.function(source, resources={"accelerator": "cpu"})
    facts, output = submit(project, "--ntasks=4", "--gpus-per-task=1")
    assert facts["JobState"] == "COMPLETED", output
    assert json.loads((project.folder / "seen").read_text()) == [[2, 2], ["0,1", "0,1"], "/mnt"]


@real
def test_the_doctor_on_two_nodes(submit, tmp_path):
    (project := Project(tmp_path / "project")).folder.mkdir()
    project.function("def main(params): pass", resources={"workers": 2, "cpus": 2})
    facts, output = submit(project, "--nodes=2", command=["doctor"])
    assert facts["JobState"] == "COMPLETED" and "on 2 nodes" in output and "a sum over 2 workers" in output, output
