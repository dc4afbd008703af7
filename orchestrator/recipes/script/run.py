"""Runs one trial of the recipe `script`: it restores the checkpoint folder, starts the script, and follows it."""

import contextlib
import tempfile
from pathlib import Path

from orchestrator.recipes.capture import mutation
from orchestrator.recipes.script import launching
from orchestrator.recipes.script.checkpoints import CheckpointFolder
from orchestrator.recipes.script.config import Config
from orchestrator.recipes.script.events import EventReceiver
from orchestrator.recipes.script.metrics import MetricReader
from orchestrator.recipes.script.monitor import ScriptMonitor
from orchestrator.recipes.script.watcher import ScriptWatcher
from orchestrator.trial.ranks import HEARTBEAT
from orchestrator.trial.reporter import TrialStopped
from orchestrator.trial.trial import Trial


def run(config: Config, trial: Trial) -> None:
    """Run the script on this rank until it ends or the trial is stopped. Every rank calls this."""
    context = trial.context
    context.reporter.heartbeats_show_life = False  # the monitor's heartbeats go on even if the script hangs
    context.saver.recipe_describes_forks = True  # the monitor says which checkpoints other trials may start from
    folder = CheckpointFolder(trial, is_known_to_script=launching.knows_checkpoint_folder(config, trial))
    folder.restore(wait_for_all_ranks=lambda: context.ranks.agree(HEARTBEAT))
    reader = MetricReader(config, trial, was_checkpoint_read=folder.was_read)
    try:
        _start_and_follow(config, trial, folder, reader)
    except TrialStopped:
        folder.clear()  # what is worth keeping has been copied
        raise
    # Spares are second copies of the script's weights. They can go if all the originals are in the trial's own folder.
    if trial.rank == 0 and not reader.outside_paths:
        folder.drop_spares()


def _start_and_follow(config: Config, trial: Trial, folder: CheckpointFolder, reader: MetricReader) -> None:
    """Start the script and follow it. However that ends, its processes and its scratch folder are gone afterwards."""
    context = trial.context
    port = _agree_on_port(config, trial)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(folder.stop_watching)
        cleanup.enter_context(mutation.announced(context))
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="sweep-script-")))
        cleanup.callback(context.inputs.reads.close)
        # The script may be waiting at an event, so it is ended only after the events are closed.
        process_cleanup = cleanup.enter_context(contextlib.ExitStack())
        events = EventReceiver(scratch, context.judging.objectives, reader.trust.sources)
        cleanup.callback(events.close)
        process = launching.start_script(config, trial, folder=folder, scratch=scratch, events=events, port=port)
        process_cleanup.callback(process.close)
        watcher = ScriptWatcher(trial, process=process, events=events, reader=reader, folder=folder)
        ScriptMonitor(trial, watcher, resumes_by_arguments=bool(config.resume)).follow()


def _agree_on_port(config: Config, trial: Trial) -> int:
    """Return the port that rank 0 has picked for the script's ranks to meet at, or 0 if the script runs alone."""
    is_distributed = trial.world_size > 1 or config.torchrun
    port = launching.free_port() if is_distributed and trial.rank == 0 else 0
    return trial.context.ranks.agree(HEARTBEAT, [port])[0][0]
