"""Prepares a trial's data in a process without a device, so that the trial later finds it in the store's cache."""

import os
import traceback
from collections.abc import Callable
from pathlib import Path

from orchestrator.core.assignment import Assignment
from orchestrator.core.data_task import DataOutcome, DataProgress
from orchestrator.core.errors import StoreError, TrialError
from orchestrator.core.messages import Action, Answer, Failed, Message, Reported, SyncRequest
from orchestrator.core.redaction import Redactor
from orchestrator.data.faults import TableError
from orchestrator.recipes import registry
from orchestrator.store.backends.protocol import LONGEST_OUTAGE
from orchestrator.store.cache import SharedCache
from orchestrator.store.sweeps import SweepStore
from orchestrator.store.workspace import Workspace
from orchestrator.training import hub_kernels
from orchestrator.training.devices import GPU_VISIBILITY_VARIABLES
from orchestrator.training.forked_pool import ProcessDied
from orchestrator.trial.context import TrialContext
from orchestrator.trial.randomness import seed_everything
from orchestrator.trial.ranks import Ranks
from orchestrator.trial.reads import Reads
from orchestrator.trial.trial import Trial
from orchestrator.trial.worker_cache import WorkerCache
from orchestrator.worker import failures, hub_token
from orchestrator.worker.inputs import localize

BuildEntry = Callable[[SharedCache, str, Callable[[Path], None]], Path]


class DataLink:
    """The `Link` of a trial that only prepares data. Its warnings are dropped, since the real trial repeats them.

    Attributes:
        progress: The latest line of progress.
        entries: The keys of the cache entries that the trial has asked for.
    """

    def __init__(self, build_entry: BuildEntry) -> None:
        self.progress = ""
        self.entries: list[str] = []
        self._build_entry = build_entry

    def tell(self, message: Message) -> None:
        if isinstance(message, DataProgress):
            self.progress = message.text

    def ask(self, message: Reported | SyncRequest) -> Answer:
        return Answer(Action.CONTINUE)

    def notice(self) -> Action:
        return Action.CONTINUE

    def forks(self) -> frozenset[int]:
        return frozenset()

    def lent_cores(self) -> int:
        return 0

    def build(self, cache: SharedCache, key: str, build: Callable[[Path], None]) -> Path:
        self.entries.append(key)
        return self._build_entry(cache, key, build)


def run(assignment: Assignment, link: DataLink) -> DataOutcome:
    """Prepare the data of an assignment's trial, and return how that ended. The process is of no further use."""
    redact = Redactor(assignment.environment.secrets)
    try:
        _set_up_process(assignment)
        _prepare(assignment, link)
    except Exception as error:
        if is_fault_of_data(error):
            return DataOutcome(fault=Failed(redact(str(error))[-failures.MAX_ERROR_LENGTH :]))
        return DataOutcome(obstacle=redact("".join(traceback.format_exception_only(error)).strip()))
    return DataOutcome(entries=link.entries)


def is_fault_of_data(error: Exception) -> bool:
    """Tell whether an error would be the same on any node, unlike one for lack of a network, a library or memory."""
    if not isinstance(error, TrialError) or isinstance(error, ProcessDied):
        return False
    return isinstance(error, TableError) or not isinstance(error.__context__, OSError | ImportError | MemoryError)


def _set_up_process(assignment: Assignment) -> None:
    """Give this process the trial's variables and folder, and hide the node's GPUs from it."""
    environment = assignment.environment
    os.environ.update(dict.fromkeys(GPU_VISIBILITY_VARIABLES, ""))
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    hub_kernels.refuse()
    hub_token.withhold_from_other_hub(environment.variables)
    os.environ.update(
        {name: value for name, value in environment.variables.items() if name not in GPU_VISIBILITY_VARIABLES}
    )
    if environment.umask is not None:
        os.umask(environment.umask)
    if os.path.isdir(environment.folder):
        os.chdir(environment.folder)


def _prepare(assignment: Assignment, link: DataLink) -> None:
    import torch

    storage = assignment.storage
    store = SweepStore(storage.store, storage.sweep, storage.upload_threads, LONGEST_OUTAGE)
    local_folder = store.files.local(storage.sweep)
    if local_folder and not local_folder.is_dir():
        raise StoreError(f"This node cannot see the store {storage.store}.")
    cache = SharedCache(store.files, storage.cache_folder)
    # The user's callbacks and evaluators are not run here, so they need not be on this node.
    assignment.task.files = {key: file for key, file in assignment.task.files.items() if not file.is_code}
    context = TrialContext(
        assignment,
        link=link,
        ranks=Ranks(),
        workspace=Workspace(store, assignment.id, ""),
        shared_cache=cache,
        worker_cache=WorkerCache(),
    )
    config_values, context.channel.inputs = localize(assignment, cache, {}, Reads())
    recipe = registry.load(assignment.task.recipe)
    prepare = recipe.data_preparer()
    if prepare is None:
        return
    seed_everything(assignment.task.seed)
    try:
        prepare(recipe.config_class.model_validate(config_values), Trial(context, torch.device("cpu")))
    finally:
        context.inputs.check()  # a file that was edited meanwhile is the likelier cause of any error
