"""Stores the user's code while the sweep runs, on a thread of its own, so that the result outlives the project."""

import concurrent.futures
import logging
from collections.abc import Callable

from orchestrator.core.errors import StoreError
from orchestrator.core.reads import Ranges
from orchestrator.core.records import Evaluated, Record, Run, StateChange, Used
from orchestrator.core.redaction import Redactor, secrets_among
from orchestrator.driver.code_copy import CodeCopy
from orchestrator.driver.coordinator import Coordinator
from orchestrator.driver.project_files import ProjectFiles
from orchestrator.search.attempt import Attempt
from orchestrator.spec.project_folder import project_folder
from orchestrator.spec.trials import TrialSpec
from orchestrator.store.kept_code import KeptCode

log = logging.getLogger(__name__)
POLL_INTERVAL = 0.1  # seconds


class CodeKeeper:
    """Follows one driver's attempts, and stores the files that they use.

    Most trials use the same files as those before them. The driver's loop only finds that out, and all else happens on
    the thread. What the store refuses is tried again with the next files, and at the end.
    """

    def __init__(self, coordinator: Coordinator, code: CodeCopy) -> None:
        """Begin to store the run's copy of the code. The run must have been recorded."""
        journal = coordinator.journal
        self._coordinator = coordinator
        self._history = journal.history
        self._code = code
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "code")
        self._programs: dict[tuple[str, str | None], TrialSpec] = {}  # by the trial's id and the evaluation's name
        self._seen_rows: dict[object, set[tuple[int, int]]] = {}  # the ranges of reads, for each run and inputs
        # Only the thread touches these.
        self._kept = KeptCode(journal.store)
        self._files = ProjectFiles(project_folder(coordinator.spec), journal.store.location)
        self._copied_count = 0
        self._stored_digests: set[str] | None = None
        self._stored_manifest: tuple[float, str] | None = None  # with the time of its run
        self._error: Exception | None = None

        coordinator.begin_listeners.append(self._on_begin)
        journal.listeners.append(self._on_record)
        self._submit(coordinator.spec.cells[0].first, rows=[])

    def finish(self, give_up: Callable[[], bool]) -> None:
        """Wait until all is stored, or until `give_up` returns True. Warn if something could not be stored."""
        last_write = self._thread.submit(self._store, self._history.runs[-1])
        while not last_write.done() and not give_up():
            concurrent.futures.wait([last_write], POLL_INTERVAL)
        self._thread.shutdown(wait=False, cancel_futures=True)
        if self._error:
            log.warning(f"The store lacks some of the code, so an export needs the project's folder. {self._error}")

    def _on_begin(self, attempt: Attempt) -> None:
        evaluation = attempt.evaluation.name if attempt.evaluation else None
        self._programs[attempt.id, evaluation] = attempt.spec
        self._submit(attempt.spec, rows=[])

    def _on_record(self, record: Record) -> None:
        if isinstance(record, Evaluated):
            program = self._programs.pop((record.id, record.result["name"]), None)
            if program:
                self._submit(program, record.result["reads"])
        elif isinstance(record, Used | StateChange) and (record.id, None) in self._programs:
            # A trial's own rows include those of its earlier attempts, and of a trial whose steps it took over.
            self._submit(self._programs[record.id, None], self._history.trials[record.id].reads)

    def _submit(self, trial: TrialSpec, rows: Ranges) -> None:
        """Have the thread keep a trial's inputs and these rows of the table of reads, unless it has done so before."""
        run = self._history.runs[-1]  # an update begins another
        inputs = tuple((file.location, file.content) for file in trial.inputs.values())
        program = (run.time, inputs, getattr(trial.config, "folder", None))
        is_new_program = program not in self._seen_rows
        seen_rows = self._seen_rows.setdefault(program, set())
        new_rows = [[start, stop] for start, stop in rows if (start, stop) not in seen_rows]
        if is_new_program or new_rows:
            seen_rows.update((start, stop) for start, stop in new_rows)
            secrets = self._coordinator.spec.secrets | trial.secrets | secrets_among(trial.resources.env)
            self._thread.submit(self._keep, run, trial, new_rows, secrets)

    def _keep(self, run: Run, trial: TrialSpec, rows: Ranges, secrets: dict[str, str]) -> None:
        redact = Redactor(secrets)
        copied = self._code.files_after(self._copied_count)
        self._copied_count += len(copied)
        table = self._history.reads
        try:
            self._files.add_copied_code(copied, redact)
            self._files.add_inputs(trial, redact)
            self._files.add_reads(trial, table.select(rows), table.outputs, redact)
        except Exception as error:  # nobody waits for this thread's results, and the trials must go on
            log.warning(f"Some files of the project could not be kept, so an export may lack them. {error!r}")
        self._store(run)

    def _store(self, run: Run) -> None:
        """Write the new contents, and then the manifest that names them. A run without any files writes nothing."""
        manifest = self._files.manifest
        if not manifest.files and not manifest.left_out:
            return
        try:
            version = (run.time, manifest.model_dump_json())
            if version != self._stored_manifest:
                self._store_contents()
                self._kept.write_manifest(run, manifest)
                self._stored_manifest = version
            self._error = None
        except (StoreError, ValueError) as error:  # the latter is for a file's name that is no text
            log.debug("The code could not be stored: %r", error)
            self._error = error

    def _store_contents(self) -> None:
        if self._stored_digests is None:
            self._stored_digests = self._kept.digests()
        unstored = self._files.unstored
        self._kept.add({digest: unstored[digest] for digest in unstored.keys() - self._stored_digests})
        self._stored_digests.update(unstored)
        unstored.clear()
