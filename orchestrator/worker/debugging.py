"""Runs one trial in this process and on its terminal, as a worker would, but with nothing between it and a debugger."""

import bdb
import contextlib
import importlib
import os
import pdb
import sys
import traceback

from orchestrator.core.assignment import Assignment
from orchestrator.core.errors import SweepError
from orchestrator.recipes import registry
from orchestrator.spec.settings import Resources
from orchestrator.store.cache import SharedCache
from orchestrator.store.sweeps import SweepStore
from orchestrator.store.workspace import Workspace
from orchestrator.training import hub_kernels
from orchestrator.training.devices import DEVICES, Device
from orchestrator.trial.link import Link
from orchestrator.trial.reads import Reads
from orchestrator.trial.reporter import TrialStopped
from orchestrator.trial.trial import Trial
from orchestrator.trial.worker_cache import WorkerCache
from orchestrator.worker import failures
from orchestrator.worker.inputs import localize
from orchestrator.worker.process_group import Member, Peer
from orchestrator.worker.trial_setup import LoadedRecipe, build_trial, is_clean_exit


def run(assignment: Assignment, resources: Resources, link: Link) -> str | None:
    """Run the trial, and raise SweepError if it fails.

    If it returns a value that cannot be read as metrics, return a description of that value, and otherwise None.
    """
    device = _find_device(resources.accelerator)
    hub_kernels.refuse()
    # These must be set before torch is loaded.
    os.environ["OMP_NUM_THREADS"] = str(max(int(resources.cpus), 1))
    os.environ.update(device.hiding_gpus(set_by_user=resources.env))
    os.environ.update(assignment.environment.variables)
    store = SweepStore(assignment.storage.store, assignment.storage.sweep)
    cache = SharedCache(store.files)
    launches_process = registry.load(assignment.task.recipe).launches_process
    trial = build_trial(
        assignment,
        _sole_member(device, launches_process),
        link=link,
        workspace=Workspace(store, assignment.id, ""),
        shared_cache=cache,
        worker_cache=WorkerCache(),
    )
    config_values, guard = localize(assignment, cache, {}, Reads())
    trial.context.inputs.recording = guard.recording  # by which a shared folder is told from an outdated one
    recipe = LoadedRecipe(assignment.task, config_values)
    try:
        return _run_to_end(recipe, trial, open_debugger=assignment.options.debugger)
    finally:
        with contextlib.suppress(Exception):
            importlib.import_module("torch.distributed").destroy_process_group()


def _run_to_end(recipe: LoadedRecipe, trial: Trial, open_debugger: bool) -> str | None:
    """Import the user's code and run the trial. Any failure becomes a SweepError, after pdb if that is wanted."""
    try:
        recipe.import_user_code()
        return trial.context.reporter.report_result(recipe.run(trial))
    except TrialStopped:
        return None
    except SystemExit as request:
        if not is_clean_exit(request):
            raise SweepError(f"The trial exited with {request.code!r}.") from None
        return None
    except bdb.BdbQuit:
        raise SweepError("The debugger has ended the trial.") from None
    except SweepError:
        raise
    except Exception as error:
        print(failures.traceback_text(error), file=sys.stderr, flush=True)
        if open_debugger:
            pdb.post_mortem(error.__traceback__)
        last_line = traceback.format_exception_only(error)[-1].strip()
        raise SweepError(f"The trial failed: {last_line}") from None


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
