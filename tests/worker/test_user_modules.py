"""What a trial does to the user's globals and cached values is never seen by the next trial on its worker."""

import random
import runpy
import sys
import textwrap
import types

import pytest

from orchestrator.store.sweeps import SweepStore
from orchestrator.trial.randomness import seed_everything
from tests.support.piped import run_sweep

HEADER = """
import functools, logging, os, pickle, random, sys
import numpy, torch

def note(word):
    descriptor = os.open(os.path.join(os.path.dirname(__file__), "notes"), os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(descriptor, f"{word}\\n".encode())
    os.close(descriptor)

def main(params, trial):
    return {"loss": run(params["x"], trial), "pid": os.getpid()}

note("import")
"""


def files_read(history, trial_id):
    reads = [read for first, end in history.trials[trial_id].reads for read in history.reads.rows[first:end]]
    return {read.name for read in reads if read.kind in ("module", "file") and read.content != "absent"}


@pytest.fixture
def sweep(folder):
    """Runs one trial after another, for x from 1 on. Gives their scores, and counts workers and notes."""

    def run(source, trials=3, name="s", **keys):
        folder.write("train.py", HEADER + textwrap.dedent(source))
        notes = folder.folder / "notes"
        notes.write_text("")
        spec = {
            "recipe": "function",
            "function": f"{folder.folder}/train.py:main",
            "params": {"x": 0},
            "space": {"params.x": list(range(1, trials + 1))},
            "objective": {"minimize": "loss"},
            "limits": {"concurrency": 1, "retries": 0},
        }
        results = run_sweep(folder.folder, spec | keys, name, cpus=2)
        rows = sorted(results.trials, key=lambda row: row["params"]["params.x"])
        assert [row["error"] for row in rows] == [None] * len(rows)
        history = SweepStore(str(folder.folder / "runs"), name).history()
        return types.SimpleNamespace(
            files=[files_read(history, row["id"]) for row in rows],
            scores=[row["score"] for row in rows],
            workers=len({row["metrics"]["pid"] for row in rows}),
            count=notes.read_text().split().count,
            warnings=results.warnings,
        )

    return run


def test_a_changed_global_brings_a_new_import_on_the_same_worker(sweep, folder):
    folder.write("pkg/__init__.py", "")
    folder.write("pkg/model.py", "import torch\nclass Net(torch.nn.Linear): pass\nNET = Net(1, 1)")
    found = sweep(
        """
        from typing import Optional
        from pkg.model import NET, Net
        START = NET.weight.item()
        best: Optional[Net] = None

        def run(x, trial):
            if x in (1, 3):
                NET.weight.data += x
            trial.report({"loss": 9}, save=lambda folder: torch.save(NET, folder / "net"))
            assert NET.weight.dtype == torch.float32 and len(logging.getLogger("mine").handlers) == 1
            return round(NET.weight.item() - START)

        logging.getLogger("mine").addHandler(logging.StreamHandler())
        torch.set_default_dtype(torch.float64)
        torch.multiprocessing.set_start_method("spawn", force=True)
        """,
        trials=5,
    )
    assert (found.scores, found.workers, found.count("import"), found.warnings) == ([1, 0, 3, 0, 0], 1, 3, [])


@pytest.mark.parametrize(
    "once",
    [
        "import copyreg; copyreg.pickle(type('Kept', (), {}), note)",
        "from omegaconf import OmegaConf; OmegaConf.register_new_resolver('twice', abs)",
    ],
    ids=["survivor", "registry"],
)
def test_a_module_that_cannot_be_imported_twice_gets_a_new_worker(sweep, once):
    found = sweep(f"{once}\nSEEN = []\ndef run(x, trial):\n    SEEN.append(x)\n    return sum(SEEN)")
    assert (found.scores, found.workers) == ([1, 2, 3], 3)


def test_a_pickled_function_s_globals_and_classes_start_anew(sweep, folder):
    notebook = types.ModuleType("__main__")
    source = "import os\nclass Best: x = 0\nSEEN = []\ndef main(params, trial):\n    SEEN.append(1)\n    Best.x += params['x']\n    return {'loss': Best.x * len(SEEN), 'pid': os.getpid()}"
    exec(source, vars(notebook))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder.folder)
        found = sweep("", function=notebook.main)
    assert (found.scores, found.workers) == ([1, 2, 3], 1)


def test_an_installed_function_s_globals_start_anew(sweep, folder):
    folder.write("site-packages/theirs/__init__.py", "SEEN = []")
    source = "import os\nfrom . import SEEN\ndef main(params, trial):\n    SEEN.append(params['x'])\n    return {'loss': sum(SEEN), 'pid': os.getpid()}"
    folder.write("site-packages/theirs/train.py", source)
    found = sweep("", function=f"{folder.folder}/site-packages/theirs/train.py:main")
    assert (found.scores, found.workers) == ([1, 2, 3], 1)


@pytest.mark.parametrize("get", ["load()", "trial.cached('key', load.__wrapped__)"])
def test_a_cached_value_stays_until_a_trial_changes_it(sweep, get):
    found = sweep(
        f"""
        @functools.cache
        def load():
            note("load")
            return {{"rows": numpy.zeros(3)}}

        @functools.lru_cache(maxsize=4)
        def other():
            note("other")
            return [0]

        def run(x, trial):
            rows = {get}["rows"]
            if x == 3:
                rows += 1
            return rows.sum() + other()[0]
        """,
        trials=5,
    )
    assert found.scores == [0, 0, 3, 0, 0]
    assert [found.count(word) for word in ("load", "other", "import")] == [2, 1, 1]


def test_a_cached_function_behaves_as_python_s_own(sweep):
    found = sweep(
        """
        @functools.lru_cache(maxsize=3)
        def fibonacci(n):
            "Its docstring."
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

        @functools.cache
        def width(self=1):
            return self

        class Table:
            @functools.lru_cache
            def double(self, x):
                return 2 * x

        def run(x, trial):
            fibonacci.cache_clear()
            assert fibonacci(400) % 1000 == 675 and tuple(fibonacci.cache_info()) == (398, 401, 3, 3)
            assert pickle.loads(pickle.dumps(fibonacci)) is fibonacci and fibonacci.__doc__ == "Its docstring."
            assert fibonacci.cache_parameters() == {"maxsize": 3, "typed": False}
            assert [width(self=n) for n in range(3000)] == list(range(3000))
            assert torch.compile(lambda t: t * width(), backend="eager", fullgraph=True)(torch.ones(1)) == 1
            return Table().double(x)
        """
    )
    assert (found.scores, found.count("import")) == ([2, 4, 6], 1)


def test_a_cached_call_that_draws_is_repeated_only_from_another_random_state(sweep):
    found = sweep(
        """
        @functools.cache
        def load():
            note("load")
            return torch.rand(1).item() + random.random()

        def run(x, trial):
            torch.manual_seed(x // 4)
            return load() + torch.rand(1).item() + random.random()
        """,
        trials=5,
    )
    assert found.scores[0] == found.scores[1] == found.scores[2] != found.scores[3] == found.scores[4]
    assert found.count("load") == 2


def test_a_cached_call_is_repeated_if_the_trial_has_changed_what_it_read(sweep, folder):
    found = sweep(
        f"""
        width = functools.cache(lambda: int(os.environ["WIDTH"]))
        depth = functools.cache(lambda: len(open("{folder.folder}/depth").read()))

        def run(x, trial):
            os.environ["WIDTH"] = str(10 * x)
            with open("{folder.folder}/depth", "w") as file:
                file.write("-" * x)
            return width() + depth()
        """
    )
    assert found.scores == [11, 22, 33]


def test_a_cached_call_that_sets_something_up_runs_in_each_trial(sweep):
    found = sweep(
        """
        @functools.cache
        def precision():
            torch.set_default_dtype(torch.float64)
            return 64

        @functools.cache
        def logger():
            logging.getLogger("mine").addHandler(logging.NullHandler())
            return logging.getLogger("mine")

        def run(x, trial):
            return precision() + torch.zeros(1).element_size() + len(logger().handlers)
        """
    )
    assert found.scores == [73] * 3


@pytest.mark.parametrize("changed", ["TABLE", "load()", "trial.cached('key', load.__wrapped__)"])
def test_all_ranks_build_again_what_one_has_changed(sweep, changed):
    found = sweep(
        f"""
        @functools.cache
        def load():
            table = torch.ones(1)
            torch.distributed.all_reduce(table)
            return table

        TABLE = load.__wrapped__()

        def run(x, trial):
            table = {changed}
            total = table.clone()
            torch.distributed.all_reduce(total)
            if trial.rank == 1:
                table += x
            return total.item()
        """,
        resources={"workers": 2},
    )
    assert (found.scores, found.workers) == ([4, 4, 4], 1)


def test_a_late_import_runs_once_unless_a_trial_changes_it_or_what_it_sees(sweep, folder):
    folder.write("late/__init__.py", "from .rows import rows")
    folder.write("late/rows.py", "import os, train\ntrain.note('late')\nrows = [int(os.environ.get('ROW', 0))]")
    found = sweep(
        """
        def run(x, trial):
            assert "late" not in sys.modules
            if x == 5:
                os.environ["ROW"] = "7"
            import late.rows
            if x == 3:
                late.rows.append(1)
            return sum(late.rows)
        """,
        trials=6,
    )
    assert (found.scores, found.workers) == ([0, 0, 1, 0, 7, 0], 1)
    assert (found.count("late"), found.count("import")) == (4, 1)


READERS = {
    "pass": set(),
    "import first": {"first.py", "first.txt"},
    "import first, second": {"first.py", "first.txt", "second.py"},
    "import second": {"first.py", "first.txt", "second.py"},
    "from pkg import one, two": {"pkg/__init__.py", "pkg/one.py", "pkg/two.py"},
    "import pkg.two": {"pkg/__init__.py", "pkg/one.py", "pkg/two.py"},
    "import pkg.one": {"pkg/__init__.py", "pkg/one.py"},
    "import first; inner()": {"first.py", "first.txt", "inner.txt"},
    "outer()": {"first.py", "first.txt", "inner.txt"},
    "inner()": {"first.py", "first.txt", "inner.txt"},
    "trial.cached('key', outer)": {"first.py", "first.txt", "inner.txt"},
    "TOP.append(1)": set(),
}


def test_each_trial_is_credited_with_what_it_would_read_on_a_new_worker(sweep, folder, monkeypatch):
    for name in ("top.txt", "first.txt", "inner.txt", "pkg/__init__.py", "pkg/one.py"):
        folder.write(name, "")
    folder.write("first.py", "open('first.txt').close()")
    folder.write("second.py", "import importlib\nimportlib.import_module('first')")
    folder.write("pkg/two.py", "from . import one")
    monkeypatch.chdir(folder.folder)
    programs = [*READERS, *random.Random(0).choices(list(READERS), k=30)]
    source = f"""
        TOP = [open("top.txt").read()]
        outer = functools.cache(lambda: inner())

        @functools.cache
        def inner():
            import first
            return open("inner.txt").read()

        def run(x, trial):
            exec({programs}[x - 1], globals() | {{"trial": trial}})
            return x
        """
    found = sweep(source, trials=len(programs))
    assert found.workers == 1
    assert [files - {"train.py"} for files in found.files] == [READERS[program] | {"top.txt"} for program in programs]


ACTIONS = [
    "WEIGHTS.sum()",
    "WEIGHTS.__iadd__(1).sum()",
    "GENERATOR.random()",
    "random.random()",
    "raw().sum()",
    "raw().__iadd__(1).sum()",
    "derived()[0]",
    "noise().sum().item()",
    "noise().mul_(2).sum().item()",
    "noisier()",
    "trial.cached('key', lambda: [1]).__imul__(2).__len__()",
    "__import__('first').count()",
    "__import__('second').VALUE",
    "isinstance(made(), __import__('first').Row)",
]


@pytest.mark.parametrize("seed", range(2))
def test_any_sequence_of_trials_scores_as_on_new_workers(sweep, folder, monkeypatch, seed):
    folder.write("first.py", "class Row: pass\nCALLS = []\ndef count():\n    CALLS.append(1)\n    return len(CALLS)")
    folder.write("second.py", "import first\nVALUE = len(first.CALLS)")
    draw = random.Random(seed)
    programs = [draw.choices(ACTIONS, k=4) for _ in range(40)]
    source = f"""
        WEIGHTS = numpy.zeros(2)
        GENERATOR = numpy.random.default_rng(0)
        raw = functools.cache(lambda: numpy.ones(2))
        derived = functools.cache(lambda: [raw().sum()])
        noise = functools.cache(lambda: torch.rand(2))
        noisier = functools.cache(lambda: noise().sum().item() + random.random())
        made = functools.cache(lambda: __import__("first").Row())

        def run(x, trial):
            values = [eval(action, globals() | {{"trial": trial}}) for action in {programs}[x - 1]]
            return sum((place + 1) * float(value) for place, value in enumerate(values)) + torch.rand(1).item()
        """
    found = sweep(source, trials=len(programs), seed=0)

    def score_in_plain_python(x):
        namespace = runpy.run_path(str(folder.folder / "train.py"))
        seed_everything(0)
        trial = types.SimpleNamespace(cached=lambda key, build: values.setdefault(key, build()))
        values = {}
        try:
            return namespace["run"](x, trial)
        finally:
            sys.modules.pop("first", None)
            sys.modules.pop("second", None)

    monkeypatch.syspath_prepend(folder.folder)
    assert found.scores == [score_in_plain_python(x + 1) for x in range(len(programs))] and found.workers == 1


@pytest.mark.parametrize(("patches_from", "workers"), [(1, 3), (2, 1)])
def test_a_patch_to_a_library_that_the_function_imports_does_not_stack_up(sweep, patches_from, workers):
    found = sweep(
        f"""
        def run(x, trial):
            import tabnanny
            if x >= {patches_from}:
                original = tabnanny.format_witnesses
                tabnanny.format_witnesses = lambda found: original(found) + "!"
            return tabnanny.format_witnesses([]).count("!")
        """
    )
    assert (found.scores, found.workers) == ([int(x >= patches_from) for x in (1, 2, 3)], workers)
