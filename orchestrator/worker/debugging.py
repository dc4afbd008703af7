"""Runs a trial and its evaluations in this process, as a worker would, but with nothing between them and a debugger."""

import bdb
import contextlib
import importlib
import os
import pdb
import sys
import traceback
from collections.abc import Iterator, Mapping

from orchestrator.core.assignment import Assignment
from orchestrator.core.errors import SweepError
from orchestrator.core.evaluation import Measurements
from orchestrator.spec.settings import Resources
from orchestrator.store.cache import SharedCache
from orchestrator.store.sweeps import SweepStore
from orchestrator.training import hub_kernels
from orchestrator.training.devices import DEVICES, Device
from orchestrator.trial.link import Link
from orchestrator.trial.overlay import Overlay
from orchestrator.trial.reads import Reads
from orchestrator.trial.reporter import TrialStopped
from orchestrator.trial.trial import Trial
from orchestrator.trial.worker_cache import WorkerCache
from orchestrator.worker import failures
from orchestrator.worker.evaluation import load_program, require_measurements, run_program, users_evaluation
from orchestrator.worker.inputs import LocalInputs, localize
from orchestrator.worker.module_swap import take_out_modules
from orchestrator.worker.process_group import Member, Peer, as_single_process
from orchestrator.worker.process_state import ProcessSnapshot
from orchestrator.worker.trial_setup import LoadedRecipe, build_trial, is_clean_exit, open_workspace


class DebugWorker:
    """This process as a group of one worker. Its methods raise SweepError if the user's code fails."""

    def __init__(self, resources: Resources, variables: Mapping[str, str], launches_process: bool) -> None:
        """Set the process up for trials with these resources and environment variables."""
        device = _find_device(resources.accelerator)
        hub_kernels.refuse()
        # These must be set before torch is loaded.
        os.environ["OMP_NUM_THREADS"] = str(max(int(resources.cpus), 1))
        os.environ.update(device.hiding_gpus(set_by_user=resources.env))
        os.environ.update(variables)
        self._member = _sole_member(device, launches_process)
        self._own_modules = frozenset(sys.modules)
        self._first_settings = ProcessSnapshot()
        self._local_files = Overlay(lambda *_: None)  # it is never installed, and only tells the user's files apart

    def train(self, assignment: Assignment, link: Link) -> str | None:
        """Run the trial. If it returns a value that cannot be read as metrics, return a description of that value."""
        trial, local = self._begin(assignment, link)
        recipe = LoadedRecipe(assignment.task, local.config)
        with _explaining_failure("trial", assignment.options.debugger):
            recipe.import_user_code()
            return trial.context.reporter.report_result(recipe.run(trial))
        return None  # it was stopped, or has exited

    def evaluate(self, assignment: Assignment, link: Link) -> Measurements:
        """Run an evaluation, without the modules and the settings that the user's code has left so far."""
        evaluation = assignment.task.evaluation
        assert evaluation
        is_local = self._local_files.is_local
        self._member.ensure_process_group()
        self._first_settings.restore(is_local)
        take_out_modules(self._own_modules, is_local)
        os.environ.update(assignment.environment.variables)
        trial, local = self._begin(assignment, link)
        explaining = _explaining_failure(f"evaluation {evaluation.name}", assignment.options.debugger)
        with contextlib.closing(trial.context.workspace), explaining:
            if not users_evaluation(assignment.task):
                return require_measurements(LoadedRecipe(assignment.task, local.config).run(trial))
            with as_single_process():
                return run_program(load_program(assignment.task.recipe, local.config, evaluation), trial, evaluation)
        return Measurements(metrics={})  # it has exited

    def close(self) -> None:
        """End the process group."""
        with contextlib.suppress(Exception):
            importlib.import_module("torch.distributed").destroy_process_group()

    def _begin(self, assignment: Assignment, link: Link) -> tuple[Trial, LocalInputs]:
        store = SweepStore(assignment.storage.store, assignment.storage.sweep)
        cache = SharedCache(store.files)
        trial = build_trial(
            assignment,
            self._member,
            link=link,
            workspace=open_workspace(assignment, store),
            shared_cache=cache,
            worker_cache=WorkerCache(),
        )
        local = localize(assignment, cache, {}, Reads())
        trial.context.inputs.recording = local.guard.recording  # by which a shared folder is told from an outdated one
        self._local_files.root = local.guard.root
        self._local_files.generated = local.guard.generated
        return trial, local


@contextlib.contextmanager
def _explaining_failure(subject: str, open_debugger: bool) -> Iterator[None]:
    """Turn any failure of the block into a SweepError, after pdb if that is wanted. A stop or a clean exit ends it."""
    try:
        yield
    except TrialStopped:
        pass
    except SystemExit as request:
        if not is_clean_exit(request):
            raise SweepError(f"The {subject} exited with {request.code!r}.") from None
    except bdb.BdbQuit:
        raise SweepError(f"The debugger has ended the {subject}.") from None
    except SweepError:
        raise
    except Exception as error:
        print(failures.traceback_text(error), file=sys.stderr, flush=True)
        if open_debugger:
            pdb.post_mortem(error.__traceback__)
        last_line = traceback.format_exception_only(error)[-1].strip()
        raise SweepError(f"The {subject} failed: {last_line}") from None


def _sole_member(device: Device, launches_process: bool) -> Member:
    """Make this process a group of one, on the first visible device. Raises UnusableDevice, as a worker does."""
    device_ids = []
    if device.resource:
        visible_ids = os.environ.get(device.visible or "", "0").split(",")
        device_ids.append(visible_ids[0])
    peer = Peer(node="here", address="127.0.0.1", devices=device_ids)
    return Member(rank=0, size=1, me=peer, asked=device, join=lambda me: [me], launches=launches_process)


def _find_device(accelerator: str) -> Device:
    """Return the kind of device that `resources.accelerator` asks for. `auto` takes what this machine has."""
    if accelerator != "auto":
        return DEVICES[accelerator]
    present = (device for device in DEVICES.values() if device.resource and device.is_present())
    return next(present, DEVICES["cpu"])
