"""Finds a sweep's project folder, which holds its spec and its code. The store names kept files by their path in it."""

import os
import tempfile

from orchestrator.core.usercode import CONFIG_KEY
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec
from orchestrator.trial.dependencies.places import is_beneath
from orchestrator.trial.overlay import is_installed

RAYS_WORKING_FOLDERS = "/runtime_resources/working_dir_files/"  # in its session folder, with one copy for each upload


def uploaded_folder(path: str) -> str | None:
    """Return Ray's temporary copy of a job's working folder if the path lies in one, and otherwise None."""
    session_folder, is_uploaded, rest = path.partition(RAYS_WORKING_FOLDERS)
    return session_folder + RAYS_WORKING_FOLDERS + rest.partition("/")[0] if is_uploaded else None


def project_folder(spec: Spec) -> str:
    """Return the job's working folder, or else the lowest folder that holds the code and the spec.

    It also reaches up to the working folder if that lies above, since a function reads relative paths from there.
    """
    working_folder = os.getcwd()
    job_folder = uploaded_folder(working_folder)
    if job_folder:
        return job_folder
    trials = [*spec.with_code.values(), *spec.programs]
    folders = [folder for trial in trials for folder in _folders_of_code(trial) if not is_installed(folder)]
    project, *others = dict.fromkeys([*folders, str(spec.document.origin.folder)])
    for folder in others:
        project = shared_folder(project, folder) or project
    if is_beneath(project, working_folder):
        project = shared_folder(project, working_folder) or project
    return project


def shared_folder(first: str, second: str) -> str | None:
    """Return the lowest folder that holds both paths, or None if that is too general to be a project's.

    Too general are the home folder, the temporary folder, and all above them.
    """
    common = os.path.commonpath([first, second])
    general_folders = (os.path.expanduser("~"), tempfile.gettempdir())
    return None if any(is_beneath(folder, common) for folder in general_folders) else common


def _folders_of_code(trial: TrialSpec) -> list[str]:
    """Return the root of a trial's modules, the folder that it runs in, and those of its programs and config file."""
    files = [path for key, file in trial.inputs.items() if file.is_program(key) for path, _ in file.parts]
    if CONFIG_KEY in trial.inputs:
        files.append(getattr(trial.config, CONFIG_KEY))
    folders = [trial.code_root, getattr(trial.config, "folder", None), *map(os.path.dirname, files)]
    return [folder for folder in folders if folder and os.path.isabs(folder)]
