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
from orchestrator.training.devices import DEVICES, Device
from orchestrator.trial.context import TrialContext
from orchestrator.trial.link import Link
from orchestrator.trial.randomness import seed_everything
from orchestrator.trial.reads import Reads
from orchestrator.trial.reporter import TrialStopped
from orchestrator.trial.trial import Trial
from orchestrator.trial.worker_cache import WorkerCache
from orchestrator.worker import failures
from orchestrator.worker.inputs import localize
from orchestrator.worker.process_group import Member, Peer


def run(assignment: Assignment, resources: Resources, link: Link) -> str | None:
    """Describes what the function returned, if that was no result."""
    os.environ.update(
        {"OMP_NUM_THREADS": str(max(int(resources.cpus), 1))} | assignment.environment.variables
    )  # before torch is loaded
    recipe, store = (
        registry.load(assignment.task.recipe),
        SweepStore(assignment.storage.store, assignment.storage.sweep),
    )
    cache, device = SharedCache(store.files), _device(resources.accelerator)
    own = os.environ.get(device.visible or "", "0").split(",")[:1] if device.resource else []
    member = Member(0, 1, Peer("here", "127.0.0.1", own), device, lambda me: [me], recipe.launches_process)
    trial = Trial(
        TrialContext(
            assignment,
            link=link,
            ranks=member.ranks,
            workspace=Workspace(store, assignment.id, ""),
            shared_cache=cache,
            worker_cache=WorkerCache(),
        ),
        member.device,
    )
    config = recipe.config_class.model_validate(localize(assignment, cache, {}, Reads())[0])
    run_trial = recipe.runner()
    try:
        if load_user_code := recipe.user_code_loader():
            seed_everything(0)
            load_user_code(config)
        seed_everything(trial.seed)
        return trial.context.reporter.report_result(run_trial(config, trial))
    except TrialStopped:
        return None
    except SystemExit as leaving:
        if leaving.code not in (0, None):
            raise SweepError(f"The trial exited with {leaving.code!r}.") from None
        return None
    except bdb.BdbQuit:
        raise SweepError("The debugger has ended the trial.") from None
    except SweepError:
        raise
    except Exception as error:
        print(failures.traceback_text(error), file=sys.stderr, flush=True)
        if assignment.options.debugger:
            pdb.post_mortem(error.__traceback__)
        raise SweepError(f"The trial failed: {traceback.format_exception_only(error)[-1].strip()}") from None
    finally:
        with contextlib.suppress(Exception):
            importlib.import_module("torch.distributed").destroy_process_group()


def _device(accelerator: str) -> Device:
    kinds = [x for x in DEVICES.values() if x.resource and accelerator in ("auto", x.name)]
    return next((kind for kind in kinds if any(map(os.path.exists, kind.files))), DEVICES["cpu"])
