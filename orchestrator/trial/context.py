"""Holds what the built-in recipes and the worker need of a running attempt, beyond the public `Trial`."""

import contextlib
import functools
import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from orchestrator.core.assignment import Assignment
from orchestrator.core.errors import TrialError
from orchestrator.core.messages import Message, SyncRequest
from orchestrator.core.records import Artifact, Measured, Retraction
from orchestrator.core.redaction import Redactor
from orchestrator.store.cache import SharedCache
from orchestrator.store.workspace import Workspace
from orchestrator.trial import output_snapshot
from orchestrator.trial.channel import Channel
from orchestrator.trial.dependencies.shared_folders import find_or_build, shared_key
from orchestrator.trial.folds import FOLD_ACCESS, asks_for_fold
from orchestrator.trial.forks import Forks
from orchestrator.trial.inputs import InputGuard
from orchestrator.trial.link import Link
from orchestrator.trial.parent_replay import ParentReplay
from orchestrator.trial.position import Position
from orchestrator.trial.randomness import separate_randomness
from orchestrator.trial.ranks import ANSWER, REPORT, Ranks
from orchestrator.trial.reads import Collected
from orchestrator.trial.reporter import Reporter
from orchestrator.trial.saver import CheckpointSaver
from orchestrator.trial.worker_cache import WorkerCache

Built = TypeVar("Built")


@dataclass
class CachedValue(Generic[Built]):
    """What a worker keeps for `trial.cached`."""

    value: Built
    reads: Collected  # what its build accessed, which counts for each trial that uses the value
    fold: int | None = None  # the one that its build asked for, if it did


class TrialContext:
    """The parts of one attempt on one worker.

    Attributes:
        task, resume, fork_plan, judging, storage, options: The parts of the Assignment that a recipe may read.
        secrets: Those of the spec, as a Redactor takes them.
        position: How far the reports and logs have come.
        reporter, saver, forks: These report, write checkpoints, and know where other trials branch off.
        stopped_alone: Rank 0 was stopped while it acted for all ranks, so the others do not know and must be ended.
    """

    def __init__(
        self,
        assignment: Assignment,
        *,
        link: Link,
        ranks: Ranks,
        workspace: Workspace,
        shared_cache: SharedCache,
        worker_cache: WorkerCache,
        outliving_trial: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        """`outliving_trial` gives a block whose changes to the process the worker does not undo after the trial."""
        self.id = assignment.id
        self.number = assignment.number
        self.start_count = assignment.start_count
        self.task = assignment.task
        self.resume = assignment.resume
        self.fork_plan = assignment.fork_plan
        self.judging = assignment.judging
        self.storage = assignment.storage
        self.options = assignment.options
        self.secrets = assignment.environment.secrets
        self.workspace = workspace
        self.shared_cache = shared_cache
        self.worker_cache = worker_cache
        self.stopped_alone = False
        self.channel = Channel(assignment.id, link, ranks)
        self.position = Position(
            step=self.resume.step, reports=self.resume.reports, logged_steps=dict(self.resume.logged_steps)
        )
        self.forks = Forks(assignment, link)
        self.saver = CheckpointSaver(assignment, self.channel, workspace, self.position, self.forks)
        self.reporter = Reporter(assignment, self.channel, self.position, self.forks, self.saver)
        self._shared_folders: dict[str, Path] = {}  # those of the user's function, by key
        self._assignment = assignment
        self._outliving_trial = outliving_trial

    @property
    def ranks(self) -> Ranks:
        """The ranks that act together. Inside `alone` that is only this one."""
        return self.channel.ranks

    @property
    def inputs(self) -> InputGuard:
        """The guard that notices a change to the files from whose content the trial's id was computed."""
        return self.channel.inputs

    def redact(self, text: str) -> str:
        """Return a text without the secrets that the trial was given."""
        return str(self._redactor(text))

    @functools.cached_property
    def _redactor(self) -> Redactor:
        return Redactor(self._assignment.environment.secrets)

    def tell(self, message: Message) -> None:
        """Send a message to the driver if this is rank 0, and do nothing on the other ranks."""
        self.channel.tell_from_rank_zero(message)

    def ask_for_fold(self) -> int | None:
        """Return the trial's fold, and note that whatever is being computed rests on it."""
        if self.task.fold is not None:
            self.inputs.reads.replay([FOLD_ACCESS])
        return self.task.fold

    def copy_of_weights(self) -> Path:
        """Return a folder with the weights that this attempt evaluates. Changes to it do not reach the store."""
        assert self.resume.source is not None
        return self.workspace.copy_of_weights(*self.resume.source)

    def log_artifact(self, path: str | os.PathLike[str], name: str | None = None) -> None:
        """Copy a file or a folder among the trial's artifacts. See `Trial.log_artifact`."""
        self.channel.require_open()
        if not os.path.exists(path):
            raise TrialError(f"log_artifact was given {os.fspath(path)}, which does not exist.")
        source = Path(os.path.abspath(path))
        name = name or source.name
        name_parts = name.split("/")
        if any(part in ("", ".", "..") for part in name_parts):
            raise TrialError(f"An artifact's name must be a plain relative path, not {name}.")
        announce = functools.partial(self.channel.link.tell, Artifact(id=self.id, name=name_parts[0]))
        self.workspace.add_artifact(source, name, announce)

    def cached(self, key: Hashable, build: Callable[[], Built]) -> Built:
        """Return the object that the worker keeps under this key, built if need be. See `Trial.cached`."""
        reads = self.inputs.reads
        if key in self.worker_cache and self.worker_cache[key].fold not in (None, self.task.fold):
            self.worker_cache.drop([key])
        if key not in self.worker_cache:
            self.channel.require_open()
            measuring = self.worker_cache.measuring(key)
            with measuring, separate_randomness(seed=0), self._outliving_trial(), reads.collecting() as seen:
                built = build()
            self.inputs.check(starting=True)  # an object built from a changed input must not be kept
            fold = self.task.fold if asks_for_fold(seen) else None
            self.worker_cache[key] = CachedValue(value=built, reads=seen, fold=fold)
        entry: CachedValue[Built] = self.worker_cache[key]
        reads.replay(entry.reads)
        return entry.value

    def cache_key(self, key: str) -> str:
        """Return the key of the cache entry that `shared` keeps for a recipe's key."""
        return f"{key}-r{self.task.data_revision}" if self.task.data_revision else key

    def shared(self, key: str, build: Callable[[Path], None]) -> Path:
        """Return a folder of the store's cache, built if need be. See `Trial.shared`."""
        key = self.cache_key(key)
        checked_build = functools.partial(_build_and_check, build, self.inputs.watched())
        fetch = functools.partial(self.channel.link.build, self.shared_cache)
        recording = self.inputs.recording
        if not recording or recording.param_names is None:  # a recipe puts all that matters into the key
            return self.cached(("shared", self.shared_cache.files.address(), key), lambda: fetch(key, checked_build))
        if key not in self._shared_folders:
            self.channel.require_open()
            is_built_elsewhere = self.storage.prepare_with is not None
            full_key = shared_key(key, build, recording, is_built_elsewhere)
            with separate_randomness(seed=0):
                if is_built_elsewhere:
                    self._shared_folders[key] = fetch(full_key, checked_build)
                else:
                    self._shared_folders[key] = find_or_build(
                        full_key, checked_build, self.shared_cache, fetch, recording
                    )
        return self._shared_folders[key]

    def take_over_from_parent(self) -> None:
        """For a branch, repeat its parent's reports and logs to the driver, and restore the parent's files.

        A branch is a trial that starts from the checkpoint of another trial, its parent. For others this does nothing.
        The worker calls this on every rank before the recipe. It raises TrialStopped if a scheduler stops or pauses the
        trial at one of the repeated reports.
        """
        if not self.resume.parent:
            return
        replay = ParentReplay(self._assignment, self.workspace, self.channel, self.forks)
        own_action = [replay.replay_parent_reports(self.ranks.size)] if self.channel.is_rank_zero else []
        action = self.ranks.agree(ANSWER, own_action)[0][0]  # every rank gets rank 0's action
        self.reporter.obey(action)
        # With a store on S3, each node has a separate outputs folder, which its first rank fills.
        restores_for_its_node = self.workspace.remote and self.ranks.local_rank == 0
        if self.channel.is_rank_zero or restores_for_its_node:
            checkpoint = self.workspace.checkpoint(replay.fork_point.id, replay.fork_point.name)
            output_snapshot.restore_outputs(checkpoint, self.workspace.outputs)
            if self.channel.is_rank_zero:
                for path in output_snapshot.artifacts(checkpoint):
                    self.log_artifact(path)
        self.ranks.agree(ANSWER)  # no rank goes on until the files are restored

    def tell_data_size(self, steps_per_epoch: int, tokens_per_step: float, step: int) -> None:
        """Tell the driver what the trainer has measured, from which it works out where other trials branch off.

        If other trials can start from this one's checkpoints, rank 0 then waits to learn at which steps to save for
        them.
        """
        self.tell(Measured(id=self.id, steps_per_epoch=steps_per_epoch, tokens_per_step=tokens_per_step, step=step))
        if self.fork_plan.mode and self.channel.is_rank_zero:
            self.forks.asked |= self.channel.ask(SyncRequest()).forks

    def retract(self, restarted: bool = False) -> None:
        """Take back all reports, with their checkpoints. Every rank calls this.

        `restarted` says that the program has begun again from nothing. Otherwise the reports were misread.
        """
        self.workspace.drain()
        self.ranks.agree(REPORT)
        self.position.step = 0
        self.position.reports = 0
        self.tell(Retraction(id=self.id, restarted=restarted))

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Let rank 0 report and save for all ranks during the block, without waiting for the others.

        The others cannot hear of a stop in that time. If one comes, `stopped_alone` is set, and the worker then has the
        whole group replaced.
        """
        group = self.channel.ranks
        self.channel.ranks = Ranks()
        self.saver.ranks_represented = group.size
        try:
            yield
        finally:
            self.channel.ranks = group
            self.saver.ranks_represented = 1
            self.stopped_alone = self.reporter.stopped and group.size > 1


def _build_and_check(build: Callable[[Path], None], inputs: InputGuard, folder: Path) -> None:
    """Build a cache entry, and raise if an input changed meanwhile, so that it is not kept under the old name."""
    build(folder)
    inputs.check()
