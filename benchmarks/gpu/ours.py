"""Our trials, in the real worker that Ray would hold."""

import importlib
import itertools
import os
import statistics

import torch

from benchmarks.gpu.timing import Timing, now
from orchestrator.core.assignment import Assignment, Storage, Task
from orchestrator.core.messages import Action, Answer, Failed
from orchestrator.recipes import registry
from orchestrator.store.sweeps import SweepStore
from orchestrator.training import devices, dry_run, losses
from orchestrator.training.callbacks import Callback
from orchestrator.worker.output import TrialOutput
from orchestrator.worker.process_group import Member, Peer
from orchestrator.worker.runner import Worker
from orchestrator.worker.stacks import StackFile


class Clock(Callback):
    timing = Timing()
    first_steps, last_steps, facts = [], [], {}

    def after_step(self, trainer):
        self.timing.after(trainer.step, trainer.total_steps, trainer.position.tokens)
        if trainer.step in (1, trainer.total_steps):
            (self.first_steps if trainer.step == 1 else self.last_steps).append(now())

    def after_train(self, trainer):
        self.facts["flops"] = trainer.task.flops_per_token(sum(x.numel() for x in trainer.model.parameters()))
        if trainer.trial.context.task.recipe == "chat":
            encoded = map(trainer.task.examples.prepared.__getitem__, range(len(trainer.task.examples)))
            self.facts["examples"] = [(list(map(int, x.tokens)), list(map(bool, x.labelled))) for x in encoded]


class Link:
    """A driver that wants no weights."""

    def __init__(self):
        self.errors = []

    def tell(self, message):
        self.errors += [message.text] if isinstance(message, Failed) else []

    def ask(self, message):
        return Answer(Action.CONTINUE)

    def notice(self):
        return Action.CONTINUE

    def build(self, cache, key, build):
        return cache.entry(key, build)


def _trials(spec, folder, device, count):
    kind, link = devices.of(torch.device(device)), Link()
    member = Member(0, 1, Peer("here", "127.0.0.1", [os.environ["CUDA_VISIBLE_DEVICES"]]), kind, lambda me: [me])
    worker = Worker(member, link, TrialOutput(), StackFile())
    member.held = devices.DEVICES["cpu"] if count == 1 else kind  # a release would reset the peak
    SweepStore(str(folder), "store").files.write("store/made", b"")
    config = {key: value for key, value in spec.items() if key != "recipe"}
    config["train"] = {**spec["train"], "callbacks": {"clock": {"class": f"{__file__}:Clock"}}}
    for number in range(count):
        name = f"trial-{now()}"
        task = Task(recipe=spec["recipe"], seed=number, config=config)
        storage = Storage(store=str(folder), sweep="store", compiler_cache=False)
        worker.work(Assignment(name, attempt_id=name, task=task, storage=storage))
        if link.errors:
            raise RuntimeError(link.errors[0])


def train(spec, folder, device, together=None):
    Clock.timing = Timing(together)
    _trials(spec, folder, device, 1)
    return Clock.timing.result() | Clock.facts


def gap(spec, folder, device):
    """From one trial's last step to the end of the next one's first, in seconds. The first trial loads and is left out."""
    _trials({**spec, "train": {**spec["train"], "duration": 5}}, folder, device, 6)
    return statistics.median(
        start - end
        for end, start in itertools.islice(zip(Clock.last_steps, Clock.first_steps[1:], strict=False), 1, None)
    )


def predicted_peak(spec, device):
    config = registry.load(spec["recipe"]).config_class.model_validate(
        {key: x for key, x in spec.items() if key != "recipe"}
    )
    outline = importlib.import_module(f"orchestrator.recipes.{spec['recipe']}.outline").outline(config)
    return dry_run.measure(config, outline, 1, devices.of(torch.device(device)).name, 0).peak


def loss_memory(rows, vocabulary):
    """The peak bytes of a forward and backward pass from the last hidden state: with torch's loss, and with ours."""
    peaks = []
    for loss in (lambda x, y: torch.nn.functional.cross_entropy(x.float(), y), losses.cross_entropy):
        hidden = torch.randn(rows, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        weight, labels = hidden.new_ones(vocabulary, 64), torch.zeros(rows, dtype=torch.int64, device="cuda")
        torch.cuda.reset_peak_memory_stats()
        loss(hidden @ weight.T, labels).sum().backward()
        peaks.append(torch.cuda.max_memory_allocated())
    return peaks


def machine():
    """The device's type, its peak FLOPs if they are known, and a line about it."""
    import transformers

    kind = devices.DEVICES["gpu" if torch.cuda.is_available() else "cpu"]
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    return kind.torch_type, kind.peak_flops(), f"{kind.description()}, {versions}"
