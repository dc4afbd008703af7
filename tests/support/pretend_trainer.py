"""Plays a built-in recipe to the real coordinator, a step at a time on each slot, with no torch and no files."""

import contextlib
import itertools
from dataclasses import dataclass, field, replace

from orchestrator.api.results_object import Results
from orchestrator.core.messages import Action, AttemptEnded, Failed, ForkPoint, Reported, Saving, SyncRequest
from orchestrator.core.records import NO_FILES, Checkpoint, Log, Measured, Report
from orchestrator.driver.resume import resume
from orchestrator.outcomes.sweep_outcome import from_spec
from orchestrator.store.journal import Journal
from orchestrator.store.sweeps import SweepStore
from orchestrator.training import timing
from orchestrator.training.durations import RunLength
from tests.support.piped import spec_in
from tests.support.simulation import CPU

PER_EPOCH, TOKENS = 20, 64


def base_keys(folder):
    (folder / "text.txt").write_text("text")
    keys = {"recipe": "gpt", "data": {"train": str(folder / "text.txt"), "tokenizer": "char"}}
    keys |= {"model.context": 16, "train.batch_size": 4, "train.duration": 100, "train.eval_every": 10}
    return keys | {"optimizer.schedule": "wsd", "optimizer.warmup": 5, "optimizer.decay": "10%"}


@dataclass
class PretendTrainer:
    """The loss falls slowly, and lies higher by the present rate."""

    folder: object
    device: object = field(default_factory=lambda: CPU)
    fails: object = lambda config, step: False
    check: object = lambda coordinator: None  # after each round of steps
    rounds: int = 0  # of the latest run
    most_points: int = 0
    trained: list = field(default_factory=list)

    def run(self, keys, slots=1, name="s"):
        base = {key: x for key, x in base_keys(self.folder).items() if key not in keys.get("space", ())}
        spec, running, self.rounds, self.trained = spec_in(self.folder, base | keys, name), [], 0, []
        with contextlib.closing(Journal(SweepStore(spec.settings.store_location, name))) as journal:
            self.coordinator, attempt = resume(spec, journal)
            planner = self.coordinator.planner
            planner.free_slots = lambda trial: slots - len(running)
            while True:
                while len(running) < slots and (attempt := attempt or planner.next()):
                    running.append(self._train(attempt, self.coordinator.begin(attempt, 0, self.device)))
                    attempt = None
                if not running:
                    break
                running[:] = [worker for worker in running if next(worker, "ended") != "ended"]
                self.rounds += 1
                saved = [x for trial in journal.history.trials.values() for x in trial.checkpoints.values()]
                self.most_points = max(self.most_points, len(saved))
                self.check(self.coordinator)
            self.coordinator.drop_checkpoints()
            journal.finish()
        return Results(from_spec(spec))

    def _train(self, attempt, job):
        config, names = attempt.spec.config, itertools.count()
        scale = RunLength(PER_EPOCH, TOKENS, config.train.duration)
        schedule, end = timing.schedule_of(config.optimizer, scale), timing.last_step(config, scale)
        step, reports, action = (
            job.resume.checkpoint.step if job.resume.checkpoint else 0,
            job.resume.reports,
            Action.CONTINUE,
        )

        def tell(message):
            return self.coordinator.handle(attempt, message)

        def save(needs, forks):
            tell(Saving())
            tell(ForkPoint(name := f"step-{step}.{job.start_count}.{next(names)}", needs, True, forks, 0))
            for _ in range(attempt.spec.resources.workers):
                tell(Checkpoint(name, step, reports, True, job.id, files=NO_FILES))

        for theirs in job.resume.parent.donor.reports if job.resume.parent else ():
            own = replace(theirs, id=job.id, progress=theirs.step / scale.total)
            if (action := tell(Reported(own, waits=True, inherited=True)).action) is Action.STOP:
                break
        if not action:
            tell(Measured(job.id, PER_EPOCH, TOKENS, step))
        while not action:
            if step == end or (step > job.resume.step and step % scale.every(config.train.eval_every) == 0):
                loss = 1 / max(step, 1) + config.optimizer.lr * (1 + schedule.factor(max(step, 1)))
                report, reports = Report(job.id, step, step / scale.total, {"eval/loss": loss}, 0, True), reports + 1
                answer = tell(Reported(report, waits=True, last=step == end))
                if (action := answer.action) is Action.PAUSE or answer.save_state:
                    save(step + 1, [])
            if action or step == end:
                break
            if self.fails(config, step := step + 1):
                tell(Failed("on cue"))
                break
            self.trained.append(step)
            tell(Log(step, {"train/lr": 0.0}, 0, job.id))
            if step in tell(SyncRequest()).forks:
                save(step, [step])
            yield
        tell(AttemptEnded(stopped=bool(action), seconds=1.0))
