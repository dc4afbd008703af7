"""Runs the training loop that the built-in recipes share.

Trials whose first steps are the same train them only once. One trial, the parent, saves a checkpoint at the last common
step, which is called a fork point. The other, a branch, starts from that checkpoint. An attempt is one uninterrupted
run of a trial on its workers, and a report sends an evaluation's metrics to the sweep's driver.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import torch

from orchestrator.core.errors import Diverged, MicroBatchTooLarge
from orchestrator.core.metric_names import FLOPS, PARAMETERS, PROGRESS, TOKENS
from orchestrator.training import compiler_cache, devices, optimizers, timing
from orchestrator.training.batches import StepData
from orchestrator.training.borrowed_threads import BorrowedThreads
from orchestrator.training.callbacks import unsaved_state
from orchestrator.training.checkpoints.loading import load_starting_checkpoint
from orchestrator.training.checkpoints.saving import save_checkpoint
from orchestrator.training.checkpoints.timer import CheckpointTimer
from orchestrator.training.config import TrainingConfig
from orchestrator.training.durations import RunLength, is_due
from orchestrator.training.evaluators.run import Evaluators
from orchestrator.training.metric_reducer import MetricReducer, MetricsByStep
from orchestrator.training.state import TrainingState
from orchestrator.training.task import Task
from orchestrator.training.throughput import EXAMPLES, ThroughputMeter
from orchestrator.trial.randomness import separate_randomness
from orchestrator.trial.trial import Trial

State = TypeVar("State", bound=TrainingState)
Result = TypeVar("Result")


def train(config: TrainingConfig, task: Task, trial: Trial) -> None:
    """Train a task's model."""
    run_on_device(config, task, trial, Trainer, Trainer.fit)


def run_on_device(
    config: TrainingConfig, task: Task, trial: Trial, state_class: type[State], work: Callable[[State], Result]
) -> Result:
    """Build the state of a run, and return what `work` makes of it.

    Raise MicroBatchTooLarge if the device runs out of memory and a retry could need less.
    """
    device_kind = devices.of(trial.device)
    micro_batch_limit = trial.context.options.max_micro_batch_size
    if micro_batch_limit:
        config = config.with_micro_batch_limit(micro_batch_limit, trial.world_size)
    compiles = config.train.compile or device_kind.fixed_shapes
    shares_graphs = compiles and trial.context.storage.compiler_cache
    with contextlib.ExitStack() as stack:
        if shares_graphs:
            stack.enter_context(compiler_cache.synced_with_store(trial, device_kind))
        if task.layout is not None:  # its examples differ in length
            stack.enter_context(_without_cudnn_attention())
        state = None
        try:
            state = state_class(config, task, trial)
            return work(state)
        except (RuntimeError, MemoryError) as error:
            micro_batch_size = config.max_micro_batch_size(trial.world_size)
            if device_kind.has_run_out(error) and _could_need_less_memory(config, state, micro_batch_size):
                raise MicroBatchTooLarge(str(error), math.ceil(micro_batch_size / 2)) from error
            raise


@contextlib.contextmanager
def _without_cudnn_attention() -> Iterator[None]:
    """Keep torch from choosing cuDNN's attention kernel, which it prefers on an H100.

    cuDNN builds a plan for each new shape. Where nearly every batch has a new width, that takes longer than training.
    """
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def _could_need_less_memory(config: TrainingConfig, state: TrainingState | None, micro_batch_size: int) -> bool:
    """Tell whether a retry with a limit on the micro batch could help. `state` is None if it could not be built."""
    if state is None:
        # Memory ran out before training, where only a pipeline runs a micro-batch: it times its layers on one.
        return config.train.strategy == "pipeline" and micro_batch_size > 1
    may_recompute_more = config.train.activation_checkpointing is None
    return micro_batch_size > 1 or state.strategy.can_free_gradients or may_recompute_more


class Trainer(TrainingState):
    """Trains, evaluates and reports on one worker, in step with the trial's other workers.

    Callbacks see it as a `TrainerView`, and evaluations as an `EvaluationContext`. Those document its public methods.
    """

    def __init__(self, config: TrainingConfig, task: Task, trial: Trial) -> None:
        super().__init__(config, task, trial)
        examples_per_step = min(self.options.batch_size, len(task.examples))
        self.run_length = RunLength(
            steps_per_epoch=self.data.per_epoch,
            tokens_per_step=examples_per_step * task.mean_tokens,
            length=self.options.duration,
        )
        self.total_steps = self.run_length.total
        self.schedule = timing.schedule_of(config.optimizer, self.run_length)
        self._warn_of_short_run()
        self._last_step = timing.last_step(config, self.run_length)
        self._eval_every = self.run_length.every(self.options.eval_every)
        self._evaluators = Evaluators(self.options, task, self.run_length)
        self._meter = ThroughputMeter(trial, self.options, self.total_steps, self.flops_per_token)
        self._metric_reducer = MetricReducer(trial, self.options.bookkeeping, self._receive_metrics)
        self._checkpoint_timer = CheckpointTimer(self.options.checkpoint_every, self.run_length)
        self._threads = BorrowedThreads(self._lent_cores)
        self._saved_step: int | None = None  # the step of which this attempt has an up-to-date checkpoint
        self._initial_callback_state: list[str] = []  # what `unsaved_state` returned before the first step
        self._cancel_reason: str | None = None
        self._divergence: str | None = None  # describes the first loss that was not finite

    def _lent_cores(self) -> int:
        """Return how many further cores a step may use. A compiled model would be compiled again for them."""
        context = self.trial.context
        may_borrow = context.options.may_borrow_cores and not self.options.compile
        return context.channel.link.lent_cores() if may_borrow else 0

    def _warn_of_short_run(self) -> None:
        """Warn if the run ends during its warmup, or if the data does not fill one batch."""
        if not self.total_steps:
            return
        warmup = self.schedule.warmup
        if warmup > self.total_steps:
            self.trial.warn(f"optimizer.warmup, {warmup} steps, is longer than the run of {self.total_steps}.")
        if len(self.task.examples) < self.options.batch_size:
            self.trial.warn(f"There are {len(self.task.examples)} examples, so each epoch is one short batch.")

    def record(self, name: str, value: torch.Tensor | float, reduce: str = "mean") -> None:
        self._metric_reducer.record(self.step, name, value, reduce)

    def cancel(self, reason: str) -> None:
        if not self._cancel_reason:
            self._cancel_reason = reason or "no reason was given"

    def fit(self) -> None:
        """Load the checkpoint to start from, if there is one, and train to the last step.

        This raises Diverged if a loss is not finite. It does not return if the trial is cancelled, stopped or paused.
        """
        try:
            loaded_folder = load_starting_checkpoint(self)
            self.trial.context.tell_data_size(self.data.per_epoch, self.run_length.tokens_per_step, self.step)
            if loaded_folder:
                self._run_hook("after_load", loaded_folder)
            self._run_hook("before_train")
            self._initial_callback_state = unsaved_state(self.callbacks)
            self._report_starting_step()
            cancel_reason = self._run_steps()
            self._run_hook("after_train")
            self._drain_metrics()
            if cancel_reason:
                self.trial.cancel(f"Cancelled at step {self.step}: {cancel_reason}")
        except Exception as error:
            self._run_hook("on_error", error)
            raise
        finally:
            self._threads.give_back()
            self._metric_reducer.close()
            self._run_hook("close")

    def _report_starting_step(self) -> None:
        """Make the report that is due at the step from which this attempt starts, unless the trial already has it.

        A fork point is saved before its step's evaluation, so a trial that starts from one may still have to evaluate.
        """
        resume = self.trial.context.resume
        if resume.reports > 0 and resume.step == self.step:
            return
        # `resume.source` is set if the attempt continues from a checkpoint of this sweep. At the last step, a fork
        # point is also saved before an unfinished epoch gets its `after_epoch`: see `_finish_last_step`.
        if resume.source and self.step == self._last_step and not self._is_at_epoch_boundary():
            self._run_hook("after_epoch")
        if self.step >= self._last_step:
            self._report(last=True)
        elif self.step == 0 and self.options.eval_at_start and self._eval_every:
            self._report(last=False)
        elif resume.source and self._is_evaluation_due():
            self._report(last=False, validate=is_due(self.step, self._eval_every))

    def _run_steps(self) -> str | None:
        """Make all remaining steps. Return the reason if the run was cancelled before its last step.

        A branch is a trial that starts from a checkpoint of another trial, its parent, whose first steps it shares.
        The parent saves that checkpoint in `offer_fork` or `heartbeat`.
        """
        log_every = self.run_length.every(self.options.log_every)
        # Several workers must communicate to agree on cancelling. A lone worker can check at every step for free.
        cancel_check_every = self.run_length.every(self.options.cancel_check_every) if self.trial.world_size > 1 else 1
        is_branch = self.trial.context.resume.parent is not None
        first_step = self.step + 1
        self.model.train()
        optimizers.set_mode(self.optimizer, training=True)
        self._meter.restart(self.position.examples, self.position.tokens)

        for data in self.data.stream(range(first_step, self._last_step + 1)):
            starts_epoch = self._is_at_epoch_boundary()  # `self.step` is still the previous step here
            self.position.step = data.step
            # A resumed run calls `before_epoch` at once, even in the middle of an epoch. A branch does not, because its
            # callbacks must get only the calls that they would have had in a run from the start.
            if starts_epoch or (self.step == first_step and not is_branch):
                self._run_hook("before_epoch")
            self._run_hook("before_step")
            with self._threads.step(data.tokens):
                self._train_step(data)
            self._run_hook("after_step")
            if self._is_at_epoch_boundary():
                self._run_hook("after_epoch")
            if is_due(self.step, log_every):
                self._metric_reducer.flush()

            cancel_reason = self._agree_on_cancelling() if is_due(self.step, cancel_check_every) else None
            if self.step == self._last_step:
                self._finish_last_step(offers_fork=not cancel_reason)
            elif cancel_reason:
                self._report(last=True)
                return cancel_reason
            elif self._is_evaluation_due():
                self.trial.context.reporter.offer_fork(self.step, self._save)
                self._report(last=False, validate=is_due(self.step, self._eval_every))
            else:
                self.trial.heartbeat(self.step, self._save, due=self._checkpoint_timer.is_due(self.step))
        return None

    def _finish_last_step(self, offers_fork: bool) -> None:
        """Save a fork point if a branch needs one, run `after_epoch` for an unfinished epoch, and make the last report.

        With `offers_fork` false, no fork point is saved.
        """
        if offers_fork:
            self.trial.context.reporter.offer_fork(self.step, self._save)
        if not self._is_at_epoch_boundary():
            self._run_hook("after_epoch")
            if self.callbacks:  # they may have changed something, which makes that checkpoint out of date
                self._saved_step = None
        self._report(last=True)

    def _is_at_epoch_boundary(self) -> bool:
        """Tell whether the steps so far make a whole number of epochs."""
        return self.step % self.data.per_epoch == 0

    def _is_evaluation_due(self) -> bool:
        """Tell whether the task's validation, or an evaluator with an interval of its own, is due after this step."""
        if not self._eval_every or self.step == 0:
            return False
        return is_due(self.step, self._eval_every) or self._evaluators.is_any_due(self.step)

    def _train_step(self, data: StepData) -> None:
        """Count a step's data, set its learning rate, and update the model.

        There is no update if `train.skip_steps` covers the step, or if its batch has no label that counts in the loss.
        """
        loss_terms = data.loss_terms
        tokens = data.tokens
        if self.strategy.data_workers > 1:
            loss_terms, tokens = self.peers.total(loss_terms, tokens)
        self.position.examples += data.global_examples
        self.position.tokens += tokens
        lr_factor = self.schedule.factor(self.step)
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * lr_factor
        self.record("train/lr", self.config.optimizer.lr * lr_factor, "max")
        self.record(EXAMPLES, self.position.examples, "max")
        self.record(TOKENS, self.position.tokens, "max")
        self.record(PROGRESS, self.step / self.total_steps, "max")
        if loss_terms == 0 or self.options.skips(self.step):
            return

        loss = self.strategy.accumulate_gradients(data, loss_terms, self.scaler.scale)
        self.record("train/loss", loss, "sum")
        self.scaler.unscale_(self.optimizer)
        gradient_norm = self.strategy.clip_gradients(list(self.parameters.values()), self.options.grad_clip)
        self.record("train/grad_norm", gradient_norm, "max")
        self._run_hook("before_update")
        with self.strategy.around_update(self.record):
            self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad(set_to_none=True)

    def _report(self, last: bool, validate: bool = True) -> None:
        """Evaluate the model and report to the driver, which may have the trial save, export or stop.

        `last` marks the trial's final report. With `validate` false, the task's own validation is left out, and only
        the evaluators that are due run. If the driver stops or pauses the trial, this raises and does not return.
        """
        self._drain_metrics()
        optimizers.set_mode(self.optimizer, training=False)  # until the weights have been exported
        metrics = {} if self.position.loss is None else {"train/loss": self.position.loss}
        if self.options.eval_every != "never":
            metrics |= self._evaluate(last, validate)
        best_metrics = self.position.best or {}
        if metrics.get("eval/loss", math.inf) < best_metrics.get("eval/loss", math.inf):
            self.position.best = {"step": self.step, **metrics}
        self._run_hook("on_metrics", self.step, dict(metrics))
        self._meter.print(self.step, metrics)

        if last:  # a run with a hard stop leaves a checkpoint, for `train.load`
            wants_checkpoint = self.options.hard_stop is not None and self._saved_step != self.step
        else:
            wants_checkpoint = self._checkpoint_timer.is_due(self.step)
        progress = self.step / self.total_steps if self.total_steps else 1.0
        metrics[PARAMETERS] = self.parameter_count
        metrics[TOKENS] = self.position.tokens
        metrics[FLOPS] = float(self.flops_per_token * self.position.tokens)
        self.trial.report(
            metrics, self.step, self._save, export=self._export, progress=progress, due=wants_checkpoint, last=last
        )
        optimizers.set_mode(self.optimizer, training=not last)
        self._meter.restart(self.position.examples, self.position.tokens)

    def _evaluate(self, last: bool, validate: bool) -> dict[str, float]:
        """Return the metrics of the task's validation and of the evaluators. Training's random state stays as it is."""
        metrics: dict[str, float] = {}
        self.model.eval()
        with torch.no_grad(), separate_randomness(self.trial.seed):
            if validate:
                metrics |= self.task.evaluate(self)
            metrics |= self._evaluators.run(self, validating=validate, last=last)
        self.model.train()
        return metrics

    def _run_hook(self, hook: str, *arguments: object) -> None:
        for callback in self.callbacks.values():
            getattr(callback, hook)(self, *arguments)

    def _receive_metrics(self, metrics_by_step: MetricsByStep) -> None:
        """Pass reduced training metrics on to the callbacks and the trial, and note a loss that is not finite.

        This usually runs on the bookkeeping thread, so it leaves it to `_drain_metrics` to raise Diverged.
        """
        self._meter.add_throughput(metrics_by_step[max(metrics_by_step)])
        for step, metrics in metrics_by_step.items():
            loss = metrics.get("train/loss", self.position.loss)
            self.position.loss = loss
            if loss is not None and not math.isfinite(loss) and not self._divergence:
                self._divergence = f"train/loss was {loss} at step {step}."
            self._run_hook("on_metrics", step, dict(metrics))
        self._meter.log(metrics_by_step)

    def _drain_metrics(self) -> None:
        """Deliver every metric so far, and raise Diverged if a loss was not finite. All ranks then raise alike."""
        self._metric_reducer.drain()
        if self._divergence:
            raise Diverged(self._divergence)

    def _agree_on_cancelling(self) -> str | None:
        """Return the reason of the first rank that wants to cancel, or None if none does. Every rank must call this.

        If any rank has seen a loss that is not finite, all ranks raise Diverged instead.
        """
        by_rank = self.peers.gather((self._cancel_reason, self._divergence))
        if any(divergence for _, divergence in by_rank):
            self._drain_metrics()  # delivers that loss to the ranks that have not seen it yet, and raises
        return next((reason for reason, _ in by_rank if reason), None)

    def _save(self, folder: Path) -> None:
        """Write this rank's part of a checkpoint to resume from."""
        self._drain_metrics()
        save_checkpoint(self, folder)
        self._run_hook("after_save", folder)
        context = self.trial.context
        # If a callback has gathered state that the checkpoint lacks, no other trial may branch off from here on.
        if context.fork_plan.mode and unsaved_state(self.callbacks) != self._initial_callback_state:
            context.forks.saves_all_state = False
        self._checkpoint_timer.restart()
        self._saved_step = self.step

    def _export(self, folder: Path) -> None:
        """Gather the whole weights, and write them from rank 0 in the task's format."""
        weights = self.strategy.gather_weights()
        if self.trial.rank == 0:
            self.task.export(weights, folder)
