"""Gives lines and library calls to the real reader, in place of a script. No process runs, and nothing is stored."""

from types import SimpleNamespace

from orchestrator.core.assignment import Assignment, Judging
from orchestrator.core.records import SeriesRead
from orchestrator.core.series import series_refusal
from orchestrator.recipes.script.config import Config
from orchestrator.recipes.script.metrics import MetricReader


class OtherRank(str):
    """A line that a process with a rank above 0 has printed."""


class Reader:
    """Reads one trial. `told` has all that the driver would be told, apart from the reports and the logs."""

    def __init__(
        self, objective, scored_by="min", series=None, params=None, resume=None, was_read=None, profile=None, **metrics
    ):
        judging = Judging(
            (objective,), series={objective: series} if series else {}, scored_by=scored_by, every_report=True
        )
        assignment = Assignment("trial", judging=judging)
        assignment.resume = resume or assignment.resume
        assignment.task.params = params or {}
        assignment.options.program_profile = profile or {}
        self.objective = objective
        self.picked = series
        self.told = []
        self.warnings = []
        self.logs = {}
        context = SimpleNamespace(**vars(assignment), position=assignment.resume, tell=self.told.append, redact=str)
        context.saver = SimpleNamespace(has_restored_best=False)
        context.forks = SimpleNamespace(logs=0)
        context.workspace = SimpleNamespace(
            trial="trial",
            store=SimpleNamespace(trial_folder=lambda *_: ""),
            files=SimpleNamespace(upload=lambda _: None),
        )
        trial = SimpleNamespace(id="trial", context=context)
        trial.warn = lambda text, topic="": self.warnings.append(text)
        context.reporter = SimpleNamespace(send_log=lambda metrics, step: self.logs.update(metrics))
        self.metrics = MetricReader(Config(command=["train"], metrics=metrics), trial, lambda: was_read)
        self.evaluations = self.metrics.curve.evaluations

    def read(self, said):
        """A text is printed. A tuple of a source, a step, the values and perhaps further fields is given to a library."""
        for item in said:
            if isinstance(item, str):
                self.metrics.read_line(item, False, is_first_rank=not isinstance(item, OtherRank))
            else:
                source, step, values, *more = item
                self.metrics.read_event(
                    {"kind": "metrics", "source": source, "step": step, "values": values, **dict(*more)}
                )
        return self

    def finish(self):
        self.metrics.finish(seconds=1.0)
        self.metrics.curve.close()
        return self

    @property
    def curve(self):
        return [(evaluation.step, evaluation.metrics[self.objective]) for evaluation in self.evaluations.waiting]

    @property
    def values(self):
        return [value for _, value in self.curve]

    @property
    def choice(self):
        return next(message for message in self.told if isinstance(message, SeriesRead)).choices[self.objective]

    @property
    def refusal(self):
        """Why a sweep would stop, or None."""
        return series_refusal(self.objective, self.choice, self.picked)
