"""Whether a Slurm job is requeued, by what real sweeps have left in a store. No Slurm is needed."""

import contextlib
import signal
import subprocess

import pytest

from orchestrator.chains.chain import Chain
from orchestrator.cluster import slurm_job
from orchestrator.core import records
from orchestrator.core.errors import SweepError
from orchestrator.store.backends.factory import open_files
from orchestrator.store.cache import SharedCache, unfinished_folder
from orchestrator.store.journal import Journal
from orchestrator.store.sweeps import SweepStore
from orchestrator.training import chunk_parts
from orchestrator.training.chunks import ChunkRunner, Unfinished
from tests.support.simulation import Killed, Simulation

SPEC = {"name": "sim", "store": "runs"}
NOWHERE = "not requeued, since another would get no further"


@pytest.fixture
def job(folder, monkeypatch):
    """Runs a job after the first, whose driver does `work` before the time limit. Returns if that is requeued."""
    folder.function("def main(params): pass", **SPEC)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    for name, value in {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "1", "SLURM_RESTART_COUNT": "1"}.items():
        monkeypatch.setenv(name, value)

    def run(work):
        def run_driver(arguments, job_id, limit_is_near):
            work()
            limit_is_near.set()
            monkeypatch.setattr(subprocess, "run", run_command)
            return slurm_job.TERMINATED

        def run_command(command, **options):
            if command[0] != "scontrol":
                return real_run(command, **options)
            requeues.append(command)
            return subprocess.CompletedProcess(command, 0)

        requeues, real_run = [], subprocess.run
        monkeypatch.setattr(slurm_job, "_run_driver", run_driver)
        assert slurm_job.main("run", ["sweep.yaml"]) == 0 and requeues == [["scontrol", "requeue", "7"]]

    # A simulated sweep has another spec, for which the real method would refuse it.
    monkeypatch.setattr(Chain, "stores", lambda chain: {x: SweepStore("runs", x.name) for x in chain.stages})
    return run


def simulated(folder):
    return Simulation(folder.folder / "runs", lambda params, step, state: {"loss": 1 / step}, steps=40, save_every=1)


def emit(record_for):
    with contextlib.closing(Journal(SweepStore("runs", "sim"))) as journal:
        (trial,) = journal.history.trials.values()
        journal.emit(record_for(trial))
        journal.finish()


def test_one_long_trial_that_replaces_its_checkpoint(folder, job):
    simulation, steps = simulated(folder), []
    for _ in range(3):
        job(lambda: simulation.run({}, die_after=12))
        (trial,) = SweepStore("runs", "sim").history().trials.values()
        steps.append([saved.step for saved in trial.checkpoints.values() if saved.resumable])
    assert max(steps[0]) < min(steps[1]) <= max(steps[1]) < min(steps[2])
    simulation.resumable = False
    with pytest.raises(SweepError, match=NOWHERE):  # it trains and reports, but saves only weights
        job(lambda: simulation.run({}, die_after=2))


@pytest.mark.parametrize("name", ["sim-small", "sim.proxy-012345"])
def test_a_needed_sweep_and_a_proxy_count(folder, job, name):
    needed = {"recipe": "function", "function": "train.py:main", "objective": {"minimize": "loss"}}
    folder.function("def main(params): pass", needs={"small": needed}, **SPEC)

    def run_there():
        simulated(folder).run({})
        (folder.folder / "runs/sim").rename(folder.folder / "runs" / name)

    job(run_there)
    with pytest.raises(SweepError, match=NOWHERE):
        job(lambda: None)


def test_an_evaluation_counts_unless_it_has_failed(folder, job):
    def evaluate(name, error=None):
        empty = {key: {} for key in ("metrics", "intervals", "config", "inputs")}
        result = {"name": name, "key": name, "weights": "w", "sample": "", "error": error, "seconds": 1, "time": 0}
        emit(lambda trial: records.Evaluated(id=trial.id, result=result | empty | {"reads": [], "revision": 0}))

    simulated(folder).run({})
    job(lambda: evaluate("first"))
    job(lambda: evaluate("second"))
    with pytest.raises(SweepError, match=NOWHERE):
        job(lambda: evaluate("third", error="it broke"))


def test_data_that_takes_several_jobs_counts_but_not_another_sweeps(folder, job, monkeypatch):
    monkeypatch.setattr(chunk_parts, "PART_SECONDS", 0)
    files = open_files("runs")

    def prepare(key, killed_at=None, job_id="7"):
        def build(target):
            runner = ChunkRunner(Unfinished(files, unfinished_folder(key), target), cores=1)
            for chunk in runner.map("train", sum, [[number] for number in range(20)]):
                if chunk == killed_at:
                    raise Killed

        with contextlib.suppress(Killed), pytest.MonkeyPatch.context() as patch:
            patch.setenv("SLURM_JOB_ID", job_id)
            SharedCache(files).entry(key, build)

    job(lambda: prepare("ours", killed_at=3))
    job(lambda: prepare("ours", killed_at=11))
    for no_further in (lambda: prepare("ours", killed_at=5), lambda: prepare("theirs", job_id="8")):
        with pytest.raises(SweepError, match=NOWHERE):
            job(no_further)
    job(lambda: prepare("ours"))


def test_a_trial_may_begin_anew_but_not_in_every_job(folder, job):
    def begin_anew():
        emit(lambda trial: records.Refresh(id=trial.id, archived_sweep="old"))
        simulation.run({}, die_after=12)

    simulation = simulated(folder)
    simulation.run({}, die_after=35)
    job(begin_anew)
    job(begin_anew)
    with pytest.raises(SweepError, match="has done so 3 times"):
        job(begin_anew)
    job(lambda: simulation.run({}, die_after=12))
