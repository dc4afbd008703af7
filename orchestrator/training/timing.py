"""When each of a built-in recipe's keys begins to act."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from orchestrator.core.trajectory import Trajectory, Turn
from orchestrator.training import durations
from orchestrator.training.durations import RunLength
from orchestrator.training.schedule import Schedule

if TYPE_CHECKING:
    from orchestrator.training.config import TrainingConfig
    from orchestrator.training.optimizer_config import Optimizer

COOLDOWN = "20%"
# Every key that `trajectory` reads. What it does not read counts from the first step.
LATE_KEYS = (
    *(f"train.{name}" for name in ("duration", "hard_stop", "skip_steps", "eval_every")),
    *(f"optimizer.{name}" for name in ("schedule", "warmup", "decay", "decay_shape", "min_lr_ratio")),
)
GUESSED_EPOCH, GUESSED_TOKENS = 1000, 1000.0  # only to order trials, until one has seen the data


def schedule_of(options: "Optimizer", scale: RunLength) -> Schedule:
    warmup = scale.steps(options.warmup)
    rest = scale.total - warmup
    if options.schedule != "wsd":
        decay = scale.steps(options.decay) if options.decay else rest
        return Schedule(options.schedule, warmup, max(decay, 1), options.min_lr_ratio)
    decay = max(min(scale.steps(options.decay or COOLDOWN), rest), 0)
    return Schedule(options.decay_shape, warmup, max(decay, 1), options.min_lr_ratio, max(rest - decay, 0))


def last_step(config: "TrainingConfig", scale: RunLength) -> int:
    stop = config.train.hard_stop
    return min(scale.total, scale.steps(stop)) if stop else scale.total


def units(config: "TrainingConfig") -> set[str]:
    train, optimizer = config.train, config.optimizer
    used = [train.duration, train.hard_stop, train.eval_every, optimizer.warmup, optimizer.decay]
    used += [evaluator.every for evaluator in train.evaluators.values()]
    return {durations.parse(text)[1] for text in used if text and text != "never"}


def trajectory(config: "TrainingConfig", measured: Sequence[float], varied: Sequence[str]) -> Trajectory:
    """`measured` holds the steps of an epoch and the tokens of a step, or nothing before the data has been seen."""
    per_epoch, tokens = measured or (GUESSED_EPOCH, config.tokens_per_step() or GUESSED_TOKENS)
    scale = RunLength(int(per_epoch), tokens, config.train.duration)
    schedule, end = schedule_of(config.optimizer, scale), last_step(config, scale)
    turns = [*_rate_turns(schedule), *_skip_turns(config.train.skip_steps), *_report_turns(config, scale)]
    cools_after = schedule.decays_after if config.optimizer.schedule == "wsd" else None
    longer_may_follow = config.train.hard_stop or (schedule.shape == "constant" and "train.duration" in varied)
    spares = {end: "end"} if longer_may_follow else {}
    if cools_after and cools_after <= end:
        spares[cools_after] = "cooldown"
    exact = bool(measured) or units(config) <= {"step", "%"}
    return Trajectory(tuple(sorted(x for x in turns if x.step <= end)), end, scale.total, spares, cools_after, exact)


def _rate_turns(schedule: Schedule) -> Iterator[Turn]:
    if schedule.warmup > 1:
        yield Turn(1, f"warmup {schedule.warmup}")
    if schedule.shape != "constant" and schedule.floor < 1:
        yield Turn(schedule.decays_after + 1, f"{schedule.shape} {schedule.decay} {schedule.floor!r}")


def _skip_turns(ranges: Sequence[tuple[int, int]]) -> Iterator[Turn]:
    skipping = False
    for edge in sorted({step for pair in ranges for step in pair}):
        if skipping != any(start <= edge < stop for start, stop in ranges):
            skipping = not skipping
            yield Turn(edge, "skip" if skipping else "update")


def _report_turns(config: "TrainingConfig", scale: RunLength) -> Iterator[Turn]:
    """A trial takes over the reports too, so those on other steps part two trials."""
    train = config.train
    if not (every := scale.every(train.eval_every)):
        yield Turn(1, "no evaluations")
        return
    yield Turn(every + 1, "evaluations")
    for name, evaluator in train.evaluators.items():
        if own := evaluator.every and scale.every(evaluator.every):
            yield Turn(own + 1, f"evaluator {name}")
