import json
import time

import pytest

from orchestrator.core.assignment import Assignment, Judging
from orchestrator.core.messages import Action, Answer
from orchestrator.core.records import Checkpoint, Report
from orchestrator.core.scoring.objective import scored_by
from orchestrator.recipes.script.run import run
from orchestrator.spec.loading import load
from orchestrator.store.cache import SharedCache
from orchestrator.store.sweeps import SweepStore
from orchestrator.store.workspace import Workspace
from orchestrator.trial.context import TrialContext
from orchestrator.trial.ranks import Ranks
from orchestrator.trial.reporter import TrialStopped
from orchestrator.trial.trial import Trial
from orchestrator.trial.worker_cache import WorkerCache
from tests.support.local import of_kind

BASE = {"recipe": "script", "command": ["python", "train.py"], "objective": {"minimize": "loss"}, "tracking": False}
ECHO = """
    import json, os, sys
    json.dump({"argv": sys.argv[1:], "env": dict(os.environ), "cwd": os.getcwd(), "python": sys.executable},
              open(os.environ["SWEEP_TRIAL_FOLDER"] + "/seen.json", "w"))
    print("loss=1")
"""


class Driver:
    """Answers one attempt at a trial, with `action` at the report of step `at`."""

    def __init__(self, action, at):
        self.action, self.at, self.events = action, at, []

    def tell(self, event):
        self.events.append(event)

    def notice(self):
        return self.action if callable(self.at) and self.at() else Action.CONTINUE

    def ask(self, event):
        self.tell(event)
        return Answer(self.action if event.report.step == self.at else Action.CONTINUE)

    def of(self, kind):
        return of_kind(self.events, kind)

    def curve(self, name="loss", kind=Report):
        return [(event.step, event.metrics[name]) for event in self.of(kind) if name in event.metrics]


class Scripts:
    """Runs the first trial of a spec's cell in this process, with the real Trial and store."""

    def __init__(self, folder):
        self.project = folder
        self.store = SweepStore(str(folder.folder / "store"), "local")
        self.outputs = Workspace(self.store, "trial", "").outputs

    def write(self, source, **spec):
        self.project.write("train.py", source)
        return self.project.write("sweep.yaml", {**BASE, **spec})

    def run(self, source=None, *, action=Action.CONTINUE, at=None, resume=None, file="sweep.yaml", cell=0, **spec):
        if source:
            self.write(source, **spec)
        loaded = load(file)
        assert not loaded.blockers
        objectives = tuple(objective.metric for objective in loaded.settings.objective)
        assignment = Assignment(
            "trial", start_count=time.monotonic_ns(), judging=Judging(objectives, every_report=True)
        )
        assignment.judging.scored_by = scored_by(loaded.settings.objective)
        if resume:
            saved = resume.of(Checkpoint)[-1]
            assignment.resume.source, assignment.resume.step, assignment.resume.reports = (
                ("trial", saved.name),
                saved.step,
                saved.reports,
            )
            assignment.resume.reader_state = json.loads(json.dumps(saved.reader_state))
        self.driver = Driver(action, at)
        workspace = Workspace(self.store, "trial", "")
        trial = Trial(
            TrialContext(
                assignment,
                link=self.driver,
                ranks=Ranks(),
                workspace=workspace,
                shared_cache=SharedCache(self.store.files),
                worker_cache=WorkerCache(),
            ),
            None,
        )
        try:
            run(loaded.cells[cell].first.config, trial)
        except TrialStopped:
            assert action is not Action.CONTINUE
        return self.driver

    def echo(self, **spec):
        """What a script finds when it starts."""
        self.run(ECHO, **spec)
        return self.seen()

    def seen(self):
        return json.loads((self.outputs / "seen.json").read_text())


@pytest.fixture
def scripts(folder):
    return Scripts(folder)
