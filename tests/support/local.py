"""Runs a built-in recipe with the real Trial and store, but without Ray or a driver."""

import multiprocessing
import os
import time
import traceback
import uuid
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.core.assignment import Assignment, AttemptOptions, Task
from orchestrator.core.evaluation import TEST, Measurements
from orchestrator.core.messages import Action, Answer, Reported
from orchestrator.core.records import Checkpoint, Log, Report
from orchestrator.recipes import registry
from orchestrator.spec.loading import load
from orchestrator.store.cache import SharedCache
from orchestrator.store.sweeps import SweepStore
from orchestrator.store.workspace import Workspace
from orchestrator.trial.context import TrialContext
from orchestrator.trial.reporter import TrialStopped
from orchestrator.trial.trial import Trial
from orchestrator.trial.worker_cache import WorkerCache

PROCESSES = multiprocessing.get_context("forkserver")
PRELOAD = ["recipes.gpt.run", "recipes.classify.run", "recipes.chat.run", "training.pipeline.strategy"]
LIBRARIES = ["peft", "torch._dynamo", "torch.distributed.fsdp", "transformers.models.bert.modeling_bert"]
PROCESSES.set_forkserver_preload([*(f"orchestrator.{name}" for name in PRELOAD), *LIBRARIES, __name__])


def of_kind(messages, kind):
    """A report is given without the message around it."""
    return [
        x for message in messages if isinstance(x := message.report if isinstance(message, Reported) else message, kind)
    ]


@dataclass
class Outcome:
    store: SweepStore
    events: list = field(default_factory=list)

    def of(self, kind):
        return of_kind(self.events, kind)

    @property
    def metrics(self):
        """Of the last report."""
        return self.of(Report)[-1].metrics

    def logged(self, name):
        return {event.step: event.metrics[name] for event in self.of(Log) if name in event.metrics}

    def _last(self, resumable):
        name = [event for event in self.of(Checkpoint) if event.resumable == resumable][-1].name
        return self.store.files.local(self.store.checkpoint("trial", name))

    @property
    def weights(self):
        """The folder that the last report exported."""
        return self._last(resumable=False)

    @property
    def checkpoint(self):
        return self._last(resumable=True)

    def tensors(self):
        from safetensors.torch import load_file

        return {name: x for file in self.weights.glob("*.safetensors") for name, x in load_file(file).items()}


class Link:
    """Wants the weights of every report, and pauses the trial after `pause_at` steps."""

    def __init__(self, pause_at):
        self.left, self.events = pause_at, []

    def tell(self, event):
        self.events.append(event)

    def notice(self):
        if self.left is not None:
            self.left -= 1
        return Action.PAUSE if self.left == 0 else Action.CONTINUE

    def ask(self, event):
        self.tell(event)
        return Answer(self.notice(), True)

    def build(self, cache, key, build):
        return cache.entry(key, build)


def _run_rank(job, rank, kept):
    import torch

    from orchestrator.training import devices
    from orchestrator.worker.process_group import Member, Peer

    torch.set_num_threads(1)  # as a worker has, and sums round by the number of threads
    dist, size, environment = torch.distributed, job["workers"], dict(os.environ)
    kind = next(device for device in devices.DEVICES.values() if device.torch_type == job["device"])
    names = os.environ[kind.visible].split(",") if kind.visible in list(os.environ) else list(map(str, range(size)))
    peers = [Peer("node", "127.0.0.1", [name] * bool(kind.resource), file=job["meeting"]) for name in names[:size]]
    member = Member(rank, size, peers[rank], kind, lambda me: peers)
    assert member.kind is kind, f"torch cannot use a {kind.name}"
    try:
        store = SweepStore(job["store"], "local")
        cache = SharedCache(store.files)
        link = Link(job["pause_at"])
        trial = Trial(
            TrialContext(
                job["assignment"],
                link=link,
                ranks=member.ranks,
                workspace=Workspace(store, "trial", ""),
                shared_cache=cache,
                worker_cache=kept,
            ),
            member.device,
        )
        try:
            recipe = registry.load(job["recipe"])
            run = recipe.tester() if job["is_test"] else recipe.runner()
            result = run(recipe.config_class.model_validate(job["config"]), trial)
            if job["is_test"]:
                link.tell(result)
        except TrialStopped:
            pass
        return link.events
    finally:
        dist.destroy_process_group()
        os.environ.clear()
        os.environ.update(environment)


def _child(job, rank, results):
    try:
        results.put((rank, _run_rank(job, rank, WorkerCache())))
    except BaseException:
        results.put((rank, traceback.format_exc()))


def score_test(folder, spec, weights, overrides=None, **options):
    """Returns the Measurements on `data.test` of a folder that an earlier trial in this store has saved."""
    [measurements] = run_trial(folder, spec, overrides, tested=weights, **options).of(Measurements)
    return measurements


def run_trial(
    folder, spec, overrides=None, *, workers=1, pause_at=None, resume=None, tested=None, kept=None, device="cpu", **told
):
    """One worker runs in this process, with `kept` as its warm cache. `resume` is an Outcome that was paused."""
    loaded = load({"name": "local", **spec}, {"resources.workers": workers, **(overrides or {})})
    trial = loaded.evaluation(loaded.cells[0].first, TEST) if tested else loaded.cells[0].first
    task = Task(seed=trial.seed, files=trial.inputs, shown_config=trial.shown(), fold=trial.fold, folds=trial.folds)
    assignment = Assignment("trial", start_count=time.monotonic_ns(), task=task, options=AttemptOptions(**told))
    if tested:
        assignment.resume.source = "trial", tested.name
    if resume:
        reports = resume.of(Report)
        assignment.resume.source = "trial", resume.checkpoint.name
        assignment.resume.step, assignment.resume.reports = reports[-1].step if reports else 0, len(reports)
    job = {"recipe": trial.recipe.name, "config": trial.config.model_dump(by_alias=True, exclude_unset=True)}
    job |= {"assignment": assignment, "workers": workers, "pause_at": pause_at, "device": device}
    job["is_test"] = bool(tested)
    job |= {"store": str(Path(folder, "store")), "meeting": str(Path(folder, uuid.uuid4().hex))}
    store = SweepStore(job["store"], "local")
    if workers == 1 and device != "neuron":  # a process keeps its NeuronCore for good
        return Outcome(store, _run_rank(job, 0, kept or WorkerCache()))
    processes = multiprocessing.get_context("spawn") if device == "cuda" else PROCESSES  # an import may start CUDA
    results = processes.Queue()
    children = [processes.Process(target=_child, args=(job, rank, results)) for rank in range(workers)]
    for child in children:
        child.start()
    try:
        events = {}
        for _ in children:
            rank, events[rank] = results.get(timeout=400)
            if isinstance(events[rank], str):
                raise RuntimeError(f"rank {rank} failed:\n{events[rank]}")
        return Outcome(store, events[0])
    finally:
        for child in children:
            child.kill()
            child.join()
