"""A node that lacks the project runs what the ids name, from the store's cache and the run's copy."""

import contextlib
import shutil
from pathlib import Path

import pytest

from orchestrator.core.assignment import Assignment, Environment, Judging, Task
from orchestrator.core.errors import InputChanged
from orchestrator.core.messages import Action
from orchestrator.driver.code_copy import CodeCopy
from orchestrator.driver.preparation import Preparation
from orchestrator.recipes.script.config import Config
from orchestrator.recipes.script.run import run
from orchestrator.spec.loading import load
from orchestrator.store.cache import SharedCache
from orchestrator.store.journal import Journal
from orchestrator.store.workspace import Workspace
from orchestrator.trial.context import TrialContext
from orchestrator.trial.ranks import Ranks
from orchestrator.trial.reads import Reads
from orchestrator.trial.trial import Trial
from orchestrator.trial.worker_cache import WorkerCache
from orchestrator.worker.inputs import localize
from tests.recipes.script.conftest import BASE, Driver


def test_an_edit_before_the_upload_does_not_reach_the_node(scripts):
    project, cache = scripts.project, SharedCache(scripts.store.files)
    project.write("p/train.py", "import helper, other; print(f'loss={helper.X + other.X}')")
    for name in ("helper", "other"):
        project.write(f"p/{name}.py", "X = 1")
    planned = load(project.write("p/sweep.yaml", {**BASE, "code": ["helper.py"]})).cells[0].first
    copy = CodeCopy(scripts.store.location)
    copy.add(planned)
    for name in ("train", "helper", "other"):
        project.write(f"p/{name}.py", "X = -9")
    with contextlib.closing(Journal(scripts.store)) as journal:
        (preparation := Preparation(journal)).prepare(planned, copy=True)
    shutil.rmtree(project.folder / "p")
    assignment = Assignment(
        "trial",
        judging=Judging(objectives=("loss",)),
        task=Task(recipe="script", files=planned.inputs),
        environment=Environment(uploads=preparation.uploads(planned)),
    )
    assignment.task.config, driver = planned.config.model_dump(exclude_unset=True), Driver(Action.CONTINUE, None)
    trial = Trial(
        TrialContext(
            assignment,
            link=driver,
            ranks=Ranks(),
            workspace=Workspace(scripts.store, "trial", ""),
            shared_cache=cache,
            worker_cache=WorkerCache(),
        ),
        None,
    )
    values, trial.context.channel.inputs = localize(assignment, cache, copy.files, Reads())
    run(Config.model_validate(values), trial)
    assert driver.curve() == [(1, 2)]
    reads = [read for event in driver.events for read in getattr(event, "reads", ())]
    assert [read.name for read in reads if read.kind == "module"] == ["other.py"]


def test_edited_data_is_not_cached_under_its_old_content(scripts):
    scripts.project.write("text.txt", "old")
    planned = load({"name": "g", "recipe": "gpt", "data": {"train": "text.txt", "tokenizer": "char"}}).cells[0].first
    scripts.project.write("text.txt", "new")
    with contextlib.closing(Journal(scripts.store)) as journal, pytest.raises(InputChanged):
        Preparation(journal).prepare(planned, copy=True)
    assert not [name for name in scripts.store.files.list(".cache") if name.endswith("manifest.json")]


def test_the_modules_that_travel_with_a_script_are_bounded(scripts, monkeypatch):
    monkeypatch.setattr("orchestrator.driver.preparation.MOST_BYTES", 15)
    for name in ("a", "b", "train"):
        scripts.project.write(f"p/{name}.py", "X = 123456")
    planned = load(scripts.project.write("p/sweep.yaml", BASE)).cells[0].first
    with contextlib.closing(Journal(scripts.store)) as journal:
        Preparation(journal).prepare(planned, copy=True)
    sent = {name.rpartition("/")[2] for name in scripts.store.files.list(".cache") if name.endswith(".py")}
    assert sent == {"a.py", "train.py"}


def test_each_shard_of_a_split_reaches_the_node(scripts):
    for name in ("a", "b"):
        scripts.project.write(f"set/{name}/part.txt", name)
    planned = load({"name": "g", "recipe": "gpt", "data": {"train": "set", "tokenizer": "char"}}).cells[0].first
    with contextlib.closing(Journal(scripts.store)) as journal:
        (preparation := Preparation(journal)).prepare(planned, copy=True)
    shutil.rmtree(scripts.project.folder / "set")
    assignment = Assignment(
        "trial",
        task=Task(recipe="gpt", files=planned.inputs),
        environment=Environment(uploads=preparation.uploads(planned)),
    )
    assignment.task.config = planned.config.model_dump(exclude_unset=True)
    values, _ = localize(assignment, SharedCache(scripts.store.files), {}, Reads())
    assert [Path(file).read_text().strip() for file in values["data"]["train"]] == ["a", "b"]
