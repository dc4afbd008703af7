"""Runs a script under its supervisor, reads its lines of output, and can suspend its process tree."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

from orchestrator.core.errors import TrialError
from orchestrator.recipes.capture.taps.model_files import may_be_weights
from orchestrator.recipes.script import failure_cause
from orchestrator.recipes.script.launchers import advice_on_untapped_python
from orchestrator.recipes.script.output_pipes import OutputLines, OutputPipes
from orchestrator.recipes.script.process_records import ProcessRecords
from orchestrator.recipes.script.supervisor import KEYBOARD_VARIABLE
from orchestrator.trial.overlay import on_disk
from orchestrator.trial.startup.script_process import FOLDER_VARIABLE

SUPERVISOR = str(Path(__file__).with_name("supervisor.py"))
SUSPEND_TIMEOUT = 1.0  # seconds
# A process that waits for the disk may be inside an `open` that has emptied a file, and has no descriptor for it yet.
NOT_YET_SUSPENDED = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)


class Process:
    """A running script, with all the processes that it starts.

    Attributes:
        status: The script's exit status, once the whole tree has ended and all its output is read.
    """

    def __init__(
        self,
        command: list[str],
        folder: Path,
        environment: Mapping[str, str],
        *,
        script: str | None = None,
        interactive: bool = False,
        secrets: Mapping[str, str] | None = None,
        separates_ranks: bool = True,
    ) -> None:
        """Start the command.

        Args:
            script: The file that the command runs, if that is known.
            interactive: The script reads this process's input, and its output is shown at once, so prompts appear.
            secrets: Those of the spec, which are hidden in output that is shown at once.
            separates_ranks: The lines of ranks that a launcher in the command starts are told from those of rank 0.
        """
        stdout, scripts_stdout = os.pipe()
        stderr, scripts_stderr = os.pipe()
        self._records = ProcessRecords((scripts_stdout, scripts_stderr), environment, separates_ranks)
        # The supervisor is no process of the script's, so it gets the folder as an argument, and sets the variable.
        environment = {name: value for name, value in environment.items() if name != FOLDER_VARIABLE}
        inherited_descriptors: list[int] = []
        if interactive:
            keyboard = os.dup(0)
            inherited_descriptors.append(keyboard)
            environment[KEYBOARD_VARIABLE] = str(keyboard)
        try:
            self._supervisor = subprocess.Popen(
                [sys.executable, "-P", SUPERVISOR, f"{FOLDER_VARIABLE}={self._records.folder}", *command],
                cwd=folder,
                env=environment,
                pass_fds=inherited_descriptors,
                stdin=subprocess.PIPE,
                stdout=scripts_stdout,
                stderr=scripts_stderr,
                bufsize=0,
                start_new_session=True,
            )
        except OSError as error:
            os.close(stdout)
            os.close(stderr)
            self._records.close()
            raise TrialError(f"Cannot start {command[0]}: {error.strerror}.") from None
        finally:
            for descriptor in (*inherited_descriptors, scripts_stdout, scripts_stderr):
                os.close(descriptor)
        self.status: int | None = None
        self._command = command
        self._script = script
        self._output = OutputPipes(stdout, stderr, self._records.folder, interactive, secrets or {})

    def read(self, timeout: float, *wakeup_descriptors: int) -> list[OutputLines]:
        """Return the new lines, and copy them to the trial's log.

        This waits up to `timeout` seconds for output, or until one of the `wakeup_descriptors` can be read. It also
        sets `status`, once the script has ended and all its output is read.
        """
        has_exited = self._supervisor.poll() is not None
        batches = self._output.read(timeout, wakeup_descriptors, has_script_ended=has_exited)
        if not self._output.is_open:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.status = self._supervisor.wait(timeout)
        return batches

    def close(self) -> None:
        """End the script and all its processes, by SIGTERM and if need be by SIGKILL, and wait until they are gone."""
        assert self._supervisor.stdin
        with contextlib.closing(self._records), self._supervisor:
            with contextlib.suppress(OSError):
                self._supervisor.stdin.write(b".")  # any byte asks the supervisor to stop the script
            while self.status is None:
                self.read(0.1)

    def describe_last_lines(self) -> str:
        """Return the last lines of output, for an error message."""
        return failure_cause.describe_last_lines(list(self._output.last_lines))

    def describe_failure(self) -> str:
        """Return the exit status, the last lines and the cause, in words that continue "The script ..."."""
        return failure_cause.describe_failure(
            status=self.status or 0,
            last_lines=list(self._output.last_lines),
            failures=self._records.failures(self._output.lines_before_failure),
            was_watched=self._records.has_python_started(),
        )

    def describe_untapped_python(self) -> str:
        """Return advice for an error message if the script's Python may have run without our taps, or else nothing."""
        source = on_disk(self._script or "") or b""
        command_text = " ".join([*self._command[1:], source.decode(errors="replace")])
        return advice_on_untapped_python(command_text, self._records.has_python_started())

    def _tree(self) -> list[psutil.Process]:
        """Return the script's processes, without the two of the supervisor."""
        if self._supervisor.poll() is not None:
            return []
        try:
            inner_supervisors = psutil.Process(self._supervisor.pid).children()
            return list(inner_supervisors[0].children(recursive=True)) if inner_supervisors else []
        except psutil.Error:
            return []

    @contextlib.contextmanager
    def frozen(self) -> Iterator[list[str]]:
        """Suspend the script's processes while the block runs, and give the files that they are still writing."""
        tree = self._tree()
        try:
            for process in tree:
                with contextlib.suppress(psutil.Error):
                    process.suspend()
            deadline = time.monotonic() + SUSPEND_TIMEOUT
            files_being_written: list[str] = []
            for process in tree:
                with contextlib.suppress(psutil.Error):
                    while process.status() in NOT_YET_SUSPENDED and time.monotonic() < deadline:
                        time.sleep(0.001)
                    files_being_written += _files_being_written(process)
            yield files_being_written
        finally:
            for process in tree:
                with contextlib.suppress(psutil.Error):
                    process.resume()


def _files_being_written(process: psutil.Process) -> list[str]:
    """Return the files that a process has open for writing, but no log that it appends to, which stays open."""
    paths: list[str] = []
    for file in process.open_files():
        # macOS gives no mode, so there the name must tell.
        is_being_written = file.mode in ("w", "r+") if hasattr(file, "mode") else may_be_weights(file.path)
        if is_being_written:
            paths.append(file.path)
    return paths
