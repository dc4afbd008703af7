"""Works out at which step each of a built-in recipe's keys begins to act, so that trials can share earlier steps.

Two trials that differ only in late keys, such as the length of the cooldown, train alike up to some step. One of them,
the branch, can then start from a checkpoint of the other, its parent. A turn is a step at which something begins to
act, with a text that describes it. A trial's trajectory lists its turns, and two trials train alike until their turns
first differ.
"""

from collections.abc import Iterator, Sequence

from orchestrator.core.trajectory import Trajectory, Turn
from orchestrator.training import durations
from orchestrator.training.config import TrainingConfig
from orchestrator.training.durations import RunLength
from orchestrator.training.schedule import Schedule
from orchestrator.training.sections.optimizer import DEFAULT_COOLDOWN, Optimizer
from orchestrator.training.sections.train import Train

# Every key that `trajectory` accounts for. All other keys are taken to act from the first step.
LATE_KEYS = (
    "train.duration",
    "train.hard_stop",
    "train.skip_steps",
    "train.eval_every",
    "optimizer.schedule",
    "optimizer.warmup",
    "optimizer.decay",
    "optimizer.decay_shape",
    "optimizer.min_lr_ratio",
)
# Until a trial has measured the data, these guesses are used. They serve only to put trials in order.
GUESSED_STEPS_PER_EPOCH = 1000
GUESSED_TOKENS_PER_STEP = 1000.0


def schedule_of(options: Optimizer, run_length: RunLength) -> Schedule:
    """Return the learning-rate schedule that the optimizer's keys describe, in steps."""
    warmup = run_length.steps(options.warmup)
    after_warmup = run_length.total - warmup
    if options.schedule != "wsd":
        decay = run_length.steps(options.decay) if options.decay else after_warmup
        return Schedule(shape=options.schedule, warmup=warmup, decay=max(decay, 1), floor=options.min_lr_ratio)
    wanted_cooldown = run_length.steps(options.decay or DEFAULT_COOLDOWN)
    cooldown = max(min(wanted_cooldown, after_warmup), 0)
    return Schedule(
        shape=options.decay_shape,
        warmup=warmup,
        decay=max(cooldown, 1),
        floor=options.min_lr_ratio,
        hold=max(after_warmup - cooldown, 0),
    )


def last_step(config: TrainingConfig, run_length: RunLength) -> int:
    """Return the step at which training ends: the end of the schedule, or `train.hard_stop` if that comes first."""
    if not config.train.hard_stop:
        return run_length.total
    return min(run_length.total, run_length.steps(config.train.hard_stop))


def units(config: TrainingConfig) -> set[str]:
    """Return the units of all durations that a trial's trajectory depends on."""
    train = config.train
    written = [train.duration, train.hard_stop, train.eval_every, config.optimizer.warmup, config.optimizer.decay]
    written += [evaluator.every for evaluator in train.evaluators.values()]
    return {durations.parse(duration).unit for duration in written if duration and duration != "never"}


def trajectory(config: TrainingConfig, measured: Sequence[float], varied: Sequence[str]) -> Trajectory:
    """Return the steps at which the late keys begin to act, and those at which later runs may want to branch off.

    Args:
        measured: The steps in an epoch and the tokens in a step, or nothing if no trial has seen the data yet.
        varied: The keys of the sweep's axes.
    """
    run_length = _run_length(config, measured)
    schedule = schedule_of(config.optimizer, run_length)
    end = last_step(config, run_length)
    turns = [*_rate_turns(schedule), *_skip_turns(config.train), *_evaluation_turns(config.train, run_length)]

    cools_after = schedule.decays_after if config.optimizer.schedule == "wsd" else None
    # A spare is a step at which a trial that is added later may want to branch off: where the run ends, if a longer run
    # could continue from there, or just before the cooldown.
    spares: dict[int, str] = {}
    longer_run_may_follow = config.train.hard_stop or (schedule.shape == "constant" and "train.duration" in varied)
    if longer_run_may_follow:
        spares[end] = "end"
    if cools_after and cools_after <= end:
        spares[cools_after] = "cooldown"
    return Trajectory(
        turns=tuple(sorted(turn for turn in turns if turn.step <= end)),
        end=end,
        length=run_length.total,
        spares=spares,
        cools_after=cools_after,
        exact=bool(measured) or units(config) <= {"step", "%"},  # other units rest on the guessed size of the data
    )


def _run_length(config: TrainingConfig, measured: Sequence[float]) -> RunLength:
    """Return the run's length by the measured size of the data, or by a guess if there is none yet."""
    if measured:
        steps_per_epoch, tokens_per_step = measured
    else:
        steps_per_epoch = GUESSED_STEPS_PER_EPOCH
        tokens_per_step = config.tokens_per_step() or GUESSED_TOKENS_PER_STEP
    return RunLength(
        steps_per_epoch=int(steps_per_epoch), tokens_per_step=tokens_per_step, length=config.train.duration
    )


def _rate_turns(schedule: Schedule) -> Iterator[Turn]:
    """Yield a turn for the start of the warmup and one for the decay, each only if it changes the learning rate."""
    if schedule.warmup > 1:
        yield Turn(step=1, what=f"warmup {schedule.warmup}")
    if schedule.shape != "constant" and schedule.floor < 1:
        yield Turn(step=schedule.decays_after + 1, what=f"{schedule.shape} {schedule.decay} {schedule.floor!r}")


def _skip_turns(train: Train) -> Iterator[Turn]:
    """Yield each step at which updates stop or start again under `train.skip_steps`, whose ranges may overlap."""
    edges = {step for skipped_range in train.skip_steps for step in skipped_range}
    is_skipping = False
    for step in sorted(edges):
        if train.skips(step) != is_skipping:
            is_skipping = not is_skipping
            yield Turn(step=step, what="skip" if is_skipping else "update")


def _evaluation_turns(train: Train, run_length: RunLength) -> Iterator[Turn]:
    """Yield a turn for the step after the first validation, and after the first run of each evaluator with an interval.

    A branch inherits its parent's reports. Two trials that evaluate at different steps can therefore share no steps
    beyond the first evaluation that only one of them makes.
    """
    eval_every = run_length.every(train.eval_every)
    if not eval_every:
        yield Turn(step=1, what="no evaluations")
        return
    yield Turn(step=eval_every + 1, what="evaluations")
    for name, evaluator in train.evaluators.items():
        evaluator_every = run_length.every(evaluator.every) if evaluator.every else None
        if evaluator_every:
            yield Turn(step=evaluator_every + 1, what=f"evaluator {name}")
