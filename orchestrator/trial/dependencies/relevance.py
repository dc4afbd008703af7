"""Says which files and variables cannot be what a result rests on, so that a change to them makes nothing stale."""

import os
import re
import sys
import tempfile
from collections.abc import Iterable, Mapping

from orchestrator.core.redaction import is_credential_name
from orchestrator.store.digests import machine_cache
from orchestrator.trial.dependencies.places import Place, is_beneath
from orchestrator.trial.overlay import on_disk

SYSTEM_FOLDERS = (
    *("/etc", "/run/secrets", "/run/user", "/var/cache", "/var/run", "/System", "/usr/local/cuda"),
    *(f"{top}/{name}" for top in ("", "/usr", "/usr/local") for name in ("bin", "sbin", "lib", "lib64", "include")),
    *(f"/usr/share/{name}" for name in ("ca-certificates", "fonts", "locale", "mime", "terminfo", "zoneinfo")),
)
CACHE_VARIABLES = (
    *("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_MODULES_CACHE", "TORCH_HOME", "XDG_CACHE_HOME"),
    *("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "NUMBA_CACHE_DIR", "MPLCONFIGDIR", "TIKTOKEN_CACHE_DIR"),
)
# The scratch folders of libraries and our own, by the start of their names in the temporary folder.
SCRATCH_PREFIXES = ("sweep-", "ray/", "torchinductor_", "torchelastic_", "pymp-", "joblib_", "data-gym-cache")
BOOKKEEPING_FOLDERS = re.compile(r"/(\.git|__pycache__)(/|$)")
LOG_NAME = re.compile(r"\.(log|out|err|lock|pid|tmp)$|^events\.out\.tfevents\.")
KEY_FILE_SUFFIXES = (".pem", ".crt", ".p12")
SETTINGS_NAME = re.compile(r"\.?(?P<stem>[A-Za-z][\w-]*)(\.(txt|json|ya?ml|toml|ini|cfg))?")
SETTINGS_KEY = re.compile(r"""(\w+)["']?\s*[:=]\s*[^\s=]""")
SETTINGS_SUFFIXES = (".txt", ".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".env", ".csv", ".py")
MAX_CREDENTIAL_BYTES = 4096

# These differ between shells, machines, jobs or ranks.
VOLATILE_VARIABLE = re.compile(
    r"_|(OLD)?PWD|SHLVL|SHELL|HOME|USER(NAME)?|LOGNAME|HOST(NAME)?|TERM(_\w+)?|COLORTERM|COLUMNS|LINES|DISPLAY|STY|CI"
    r"|WINDOWID|(PYTHON|LD_LIBRARY_)?PATH|TMP(DIR)?|TEMP|VIRTUAL_ENV|PYTEST_CURRENT_TEST|(?i:(https?|all|no)_proxy)"
    r"|(LOCAL_|GROUP_|ROLE_|NODE_)?RANK|MASTER_(ADDR|PORT)|\w+_VISIBLE_(DEVICES|CORES)"
    r"|(\w+_)?(JOB|BUILD|POD|NODE|SESSION|INVOCATION)_?(ID|NAME|NUMBER|IP)|\w+_RUN_ID"
    r"|(SLURMD?|PBS|LSB|SGE|RAY|TORCHELASTIC|OMPI|PMIX?|KUBERNETES|CI|GITHUB|SSH|XDG|DBUS|VSCODE|_?CONDA)_\w+|TMUX\w*"
)


def is_relevant_variable(name: str) -> bool:
    """Tell whether a result may rest on a variable's value. A credential is renewed, and changes no result."""
    return not VOLATILE_VARIABLE.fullmatch(name) and not is_credential_name(name)


def is_log(path: str) -> bool:
    """Tell whether a file's name is that of a log, a lock or a scratch file."""
    return LOG_NAME.search(os.path.basename(path)) is not None


def is_dotenv(path: str) -> bool:
    """Tell whether a file's name is that of a list of environment variables, such as `.env.local` or `prod.env`."""
    name = os.path.basename(path)
    return name.startswith(".env") or name.endswith(".env")


def is_credential_file(path: str, size: int) -> bool:
    """Tell whether a file is small and named as credentials are, or is one of the dot files of the home folder."""
    if path.endswith(KEY_FILE_SUFFIXES):
        return True
    if size > MAX_CREDENTIAL_BYTES:
        return False
    folder, _, name = path.rpartition("/")
    if name.startswith(".") and name != ".env" and folder == os.path.expanduser("~"):
        return True
    settings_name = SETTINGS_NAME.fullmatch(name)
    if settings_name is None or not is_credential_name(settings_name["stem"]):
        return False
    keys = SETTINGS_KEY.findall((on_disk(path) or b"").decode(errors="replace"))
    return not keys or any(map(is_credential_name, keys))


def could_be_settings(path: str) -> bool:
    """Tell whether a path is named like a file that people write themselves."""
    return path.endswith(SETTINGS_SUFFIXES)


class IgnoredFolders:
    """The folders of the system, of caches and of scratch files. None counts as such if the project lies in it."""

    def __init__(self, place: Place, variables: Mapping[str, str], more: Iterable[str]) -> None:
        """`variables` are the trial's, which may name caches. `more` are further folders to ignore."""
        caches = [os.path.join(place.folder, variables[name]) for name in CACHE_VARIABLES if variables.get(name)]
        folders = [*SYSTEM_FOLDERS, sys.prefix, sys.base_prefix, str(machine_cache()), *caches, *more]
        self._project_folders = [place.root, place.folder]
        self._prefixes = tuple(
            f"{os.path.abspath(folder)}/" for folder in folders if not self._holds_project(os.path.abspath(folder))
        )
        self._temporary_folder = f"{tempfile.gettempdir()}/"

    def __contains__(self, path: str) -> bool:
        if f"{path}/".startswith(self._prefixes) or BOOKKEEPING_FOLDERS.search(path):
            return True
        if not path.startswith(self._temporary_folder):
            return False
        within_temporary = path.removeprefix(self._temporary_folder)
        top_folder = self._temporary_folder + within_temporary.partition("/")[0]
        return within_temporary.startswith(SCRATCH_PREFIXES) and not self._holds_project(top_folder)

    def _holds_project(self, folder: str) -> bool:
        return any(is_beneath(project_folder, folder) for project_folder in self._project_folders)
