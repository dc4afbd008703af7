"""The base models that a worker keeps. The `meta` device stands for a GPU."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from orchestrator.core.assignment import Assignment
from orchestrator.store.cache import SharedCache
from orchestrator.store.sweeps import SweepStore
from orchestrator.store.workspace import Workspace
from orchestrator.training import base_models
from orchestrator.trial import worker_cache
from orchestrator.trial.context import TrialContext
from orchestrator.trial.ranks import Ranks
from orchestrator.trial.trial import Trial
from orchestrator.trial.worker_cache import WorkerCache
from tests.support import samples
from tests.support.local import Link, run_trial

MODEL_BYTES = 2**26
WATCHER = """
import builtins, weakref, orchestrator, torch
from orchestrator.training import base_models

class Watcher(orchestrator.Callback):
    def before_step(self, trainer):
        earlier = getattr(builtins, "earlier_base", lambda: None)
        print(earlier() is not None, file=open("alive", "a"), flush=True)
        model = base_models.base_model(trainer.trial, "base", lambda: torch.nn.Linear(2, 2, device="meta"))
        builtins.earlier_base = weakref.ref(model)
"""


@pytest.fixture
def worker(tmp_path):
    cache = WorkerCache()
    store = SweepStore(str(tmp_path), "sweep")
    context = TrialContext(
        Assignment("trial"),
        link=Link(None),
        ranks=Ranks(),
        workspace=Workspace(store, "trial", ""),
        shared_cache=SharedCache(store.files),
        worker_cache=cache,
    )
    trial = Trial(context, torch.device("cpu"))

    def use(key, device="cpu"):
        """Runs a trial that uses a base, and gives a weak reference to that."""
        model = base_models.base_model(trial, key, lambda: nn.Linear(4096, 4096, bias=False, device=device))
        cache.next_trial(evict=False)
        return weakref.ref(model)

    return SimpleNamespace(cache=cache, trial=trial, use=use)


def test_a_base_is_weighed_and_evicted_once_trials_stop_using_it(worker, monkeypatch):
    monkeypatch.setattr(worker_cache, "MAX_IDLE_BYTES", MODEL_BYTES // 2)
    model = worker.use("first")
    assert worker.cache.total_bytes == pytest.approx(MODEL_BYTES, rel=0.1)
    for _ in range(worker_cache.RECENT_TRIALS):
        assert model()
        worker.cache.next_trial(evict=worker.cache.is_crowded)
    assert not model() and worker.cache.total_bytes == 0


def test_weights_that_are_mapped_from_a_file_count_but_hide_no_leak(worker, tmp_path):
    def load():
        mapped = torch.from_file(str(tmp_path / "weights"), shared=True, size=MODEL_BYTES // 4)
        return nn.ParameterList([mapped])

    base_models.base_model(worker.trial, "mapped", load)
    assert worker.cache.total_bytes == MODEL_BYTES and worker.cache.private_bytes < MODEL_BYTES / 10


def test_the_host_keeps_the_bases_that_were_used_last(worker, monkeypatch):
    monkeypatch.setattr(base_models, "KEPT_BYTES", MODEL_BYTES)
    first, second, first_again, third = (worker.use(key) for key in ("first", "second", "first", "third"))
    assert first() is first_again() and first() and third() and not second()


def test_a_base_leaves_the_device_before_another_is_loaded(worker):
    first = worker.use("first", "meta")
    assert worker.use("first", "meta")() is first() is not None

    def load():
        assert not first()
        return nn.Linear(2, 2)

    base_models.base_model(worker.trial, "second", load)


def test_a_base_leaves_the_device_for_one_that_is_kept_on_the_host(worker):
    on_host = worker.use("host")
    on_device = worker.use("device", "meta")
    assert worker.use("host")() is on_host() is not None and not on_device()


def test_a_worker_frees_its_device_for_a_trial_that_may_not_use_the_base(project):
    project.write("watcher.py", WATCHER)
    spec = samples.gpt(project.folder) | {"tracking": False, "limits": {"concurrency": 1}}
    spec["train"] = {"duration": 1, "batch_size": 2, "callbacks": {"watcher": {"class": "watcher.py:Watcher"}}}
    trials = {"first": {"optimizer.lr": 0.1}, "alike": {"optimizer.lr": 0.2}, "sharded": {"train.strategy": "zero3"}}
    project.write("sweep.yaml", spec | {"space": {"trial": {"grid": trials}}})
    project.run()
    assert project.lines("alive") == ["False", "True", "False"]


def test_an_evicted_base_is_freed_before_the_next_is_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(base_models, "KEPT_BYTES", 0)
    spec, kept = samples.chat(tmp_path, hidden_size=64, intermediate_size=64), WorkerCache()
    run_trial(tmp_path, spec, {"model.dtype": "int4", "train.duration": 1}, kept=kept)
    models = (entry.value for _, entry in kept.entries_by_age() if isinstance(entry.value, nn.Module))
    layers = [weakref.ref(layer) for model in models for layer in model.modules()]
    gc.collect()
    gc.freeze()  # as a worker does after its first trial
    try:
        run_trial(tmp_path, spec, {"train.duration": 1}, kept=kept)
        assert layers and not any(layer() for layer in layers) and kept.gc_unfrozen
    finally:
        gc.unfreeze()
