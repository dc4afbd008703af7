"""Each way of reading an input makes exactly its own trial stale, and no output makes any."""

import os
import shutil
import sqlite3
import textwrap
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

import orchestrator
from orchestrator.store.backends.s3 import S3Files
from tests.support import piped

PROGRAM = """
import ctypes, glob, json, multiprocessing, os, pathlib, sqlite3, subprocess, sys

def main(params, trial=None):
    namespace = {**globals(), "params": params, "trial": trial}
    exec(compile(WAYS[params["way"]], __file__, "exec"), namespace)
    return float(namespace.get("score", 0))

def read(path):
    return len(open(path).read())

def native(path, text=None):
    libc = ctypes.CDLL(None)
    descriptor = libc.open(os.fsencode(path), os.O_RDONLY if text is None else os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)
    count = libc.read(descriptor, ctypes.create_string_buffer(99), 99) if text is None else libc.write(descriptor, text.encode(), len(text))
    libc.close(descriptor)
    return count

if __name__ == "__main__":
    print("loss:", main(json.load(open(os.environ["SWEEP_PARAMS_FILE"]))))
"""


def write(name, text="changed"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def write_parquet(rows):
    pyarrow.parquet.write_table(pyarrow.table({"x": range(rows)}), "table.parquet")


def add_row(name):
    with sqlite3.connect(name) as database:
        database.execute("create table if not exists t (x)")
        database.execute("insert into t values (1)")


def relink():
    os.unlink("current")
    os.symlink("v2.txt", "current")


def set_variable(name):
    return lambda: os.environ.__setitem__(name, "changed")


# For each way: what the trial does, the edit that must make it stale, and its params.
INPUTS = {
    "open": ("score = read('a.txt')", lambda: write("a.txt")),
    "beside the code": ("score = len(pathlib.Path(__file__).with_name('b.txt').read_text())", lambda: write("b.txt")),
    "outside": ("score = read('../outside/c.txt')", lambda: write("../outside/c.txt")),
    "same size": ("score = int(open('n.txt').read())", lambda: write("n.txt", "2")),
    "link": ("score = read('current')", relink),
    "removed": ("score = os.path.exists('gone.txt') and read('gone.txt')", lambda: os.unlink("gone.txt")),
    "optional": ("score = os.path.exists('local.yaml')", lambda: write("local.yaml")),
    "optional path": ("score = pathlib.Path('local.toml').is_file()", lambda: write("local.toml")),
    "found": ("score = os.path.exists('marker.txt')", lambda: os.unlink("marker.txt")),
    "size": ("score = os.path.getsize('k.txt')", lambda: write("k.txt")),
    "stat": ("score = pathlib.Path('l.txt').stat().st_size", lambda: write("l.txt")),
    "no credential": ("score = json.load(open('token.json'))['length']", lambda: write("token.json", '{"length": 2}')),
    "prefix": ("score = len({name: value for name, value in os.environ.items() if name.startswith('APP_')})", set_variable("APP_NEW")),
    "variable in a path": ("score = subprocess.check_output(['bash', 'bin/steps.sh'])", lambda: write("rows/m.txt")),
    "tried": ("try: score = read('tried.txt')\nexcept OSError: pass", lambda: write("tried.txt")),
    "for update": ("score = len(open('update.txt', 'r+').read())", lambda: write("update.txt")),
    "listdir": ("score = len(os.listdir('listed'))", lambda: write("listed/new.txt")),
    "walk": ("score = sum(len(x[2]) for x in os.walk('tree'))", lambda: write("tree/deep/new.txt")),
    "glob": ("score = len(glob.glob('globbed/*.csv'))", lambda: write("globbed/new.csv")),
    "rglob": ("score = len(list(pathlib.Path('nested').rglob('*.csv')))", lambda: write("nested/deep/new.csv")),
    "project folder": ("score = sum(read(x) for x in os.listdir() if x.endswith('.tsv'))", lambda: write("new.tsv")),
    "module": ("import helper; score = helper.X", lambda: write("helper.py", "X = 2")),
    "optional module": ("try: from overrides import score\nexcept ImportError: pass", lambda: write("overrides.py", "score = 1")),
    "package data": ("import pkgutil; score = len(pkgutil.get_data('assets', 'words.txt'))", lambda: write("assets/words.txt")),
    "executed": ("exec(open('settings.py').read())", lambda: write("settings.py", "score = 2")),
    "getenv": ("score = len(os.getenv('FIRST', ''))", set_variable("FIRST")),
    "in environ": ("score = 'SECOND' in os.environ", set_variable("SECOND")),
    "copied environ": ("score = len(dict(os.environ).get('THIRD', ''))", set_variable("THIRD")),
    "expandvars": ("score = len(os.path.expandvars('$FOURTH_ONE'))", set_variable("FOURTH_ONE")),
    "ordinary token": ("score = len(os.environ.get('MAX_TOKENS', ''))", set_variable("MAX_TOKENS")),
    "dotenv": ("score = '1' in open('ordinary.env').read()", lambda: write("ordinary.env", "SIZE=2")),
    "fork": ("with multiprocessing.get_context('fork').Pool(1) as pool: score = len(pool.apply(pathlib.Path('d.txt').read_text))", lambda: write("d.txt")),
    "child": ("score = subprocess.check_output([sys.executable, 'child.py'])", lambda: write("e.txt")),
    "shell": ("score = subprocess.check_output('cat f.txt | wc -c', shell=True)", lambda: write("f.txt")),
    "shell script": ("score = subprocess.check_output(['bash', 'count.sh'])", lambda: write("g.txt")),
    "isolated": ("score = subprocess.check_output([sys.executable, '-I', 'alone.py'])", lambda: write("package/lonely.py", "X = 2")),
    "isolated data": ("score = subprocess.check_output([sys.executable, '-I', 'counts.py'])", lambda: write("j.txt")),
    "sqlite": ("score = sqlite3.connect('rows.db').execute('select count(*) from t').fetchone()[0]", lambda: add_row("rows.db")),
    "parquet": ("import pyarrow.parquet as pq; score = pq.ParquetFile('table.parquet').metadata.num_rows", lambda: write_parquet(2)),
    "named": ("score = native(params['path'])", lambda: write("h.txt"), "h.txt"),
    "named folder": ("score = native(params['path'] + '/i.txt')", lambda: write("folder/i.txt"), "folder"),
    "mixed folder": ("score = read('model/config.json') + native('model/w.safetensors')", lambda: write("model/w.safetensors"), "model"),
}  # fmt: skip
FILES = [
    *("a.txt", "b.txt", "../outside/c.txt", "n.txt", "v1.txt", "gone.txt", "update.txt", "listed/x", "tree/deep/x", "old.tsv"),
    *("globbed/x.csv", "nested/deep/x.csv", "d.txt", "e.txt", "f.txt", "g.txt", "h.txt", "j.txt", "k.txt", "l.txt", "rows/m.txt", "marker.txt", "assets/words.txt", "assets/__init__.py", "folder/i.txt", "model/config.json"),
    *("model/w.safetensors", "model/README.txt"),
]  # fmt: skip


def make_project(tmp_path, monkeypatch, recipe, ways):
    """Returns the spec's keys. Each way is one trial."""
    folder = tmp_path / "first/project"
    folder.mkdir(parents=True)
    monkeypatch.chdir(folder)
    write("train.py", f"WAYS = { ({name: way[0] for name, way in ways.items()})!r}\n{PROGRAM}")
    variants = {name: {"params.way": name, "params.path": "".join(way[2:])} for name, way in ways.items()}
    program = {"function": "train.py:main"} if recipe == "function" else {"command": ["python", "train.py"]}
    space = {"way": {"grid": variants}}
    return {"recipe": recipe, **program, "params": {"way": "", "path": ""}, "space": space, "objective": {"minimize": "loss"}}  # fmt: skip


def plan(keys):
    return orchestrator.plan({"name": "s", "store": "runs", **keys})


def stale_ways(keys):
    return {trial["config"]["params"]["way"] for trial in plan(keys).trials if trial["stale"]}


def run(keys, **options):
    results = piped.run_sweep(os.getcwd(), keys, **options)
    assert [trial["error"] for trial in results.trials if trial["state"] != "completed"] == []
    return results


@pytest.fixture(autouse=True)
def restored_environment():
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.mark.parametrize("recipe", ["function", "script"])
def test_each_edit_makes_exactly_the_trial_stale_that_read_it(tmp_path, monkeypatch, recipe):
    keys = make_project(tmp_path, monkeypatch, recipe, INPUTS)
    for name in FILES:
        write(name, "1")
    write("v2.txt")
    os.symlink("v1.txt", "current")
    write("helper.py", "X = 1")
    write("settings.py", "score = 1")
    write("ordinary.env", "SIZE=1\nHF_TOKEN=made-up-1")
    write("child.py", "print(len(open('e.txt').read()))")
    write("alone.py", "import sys; sys.path.append('.')\nfrom package import lonely; print(lonely.X)")
    write("package/lonely.py", "X = 1")
    write("counts.py", "print(len(open('j.txt').read()))")
    write("token.json", '{"length": 1}')
    write("bin/steps.sh", 'source "$(dirname "$0")/count.sh"')
    write("bin/count.sh", "DATA=rows; wc -c < $DATA/m.txt")
    write("count.sh", "wc -c < g.txt  # not a.txt")
    add_row("rows.db")
    write_parquet(1)
    before = {trial["params"]["way"]: trial["score"] for trial in run(keys).trials}

    for path in Path("..").rglob("*"):
        path.touch()
    shutil.move(tmp_path / "first", tmp_path / "moved")
    write("helper.py", "# a comment\n\nX = (1)  # another")
    write("ordinary.env", "SIZE=1\nHF_TOKEN=made-up-2")
    for unread in ("notes.md", "globbed/notes.md", "model/README.txt", "listed/.DS_Store", "nested/job.log"):
        write(unread)
    os.environ["UNASKED"] = "1"
    assert stale_ways(keys) == set()

    edited = set()
    for name, (_, edit, *_) in INPUTS.items():
        edit()
        edited.add(name)
        assert stale_ways(keys) == edited
    after = {trial["params"]["way"]: trial["score"] for trial in run(keys).trials}
    assert [way for way, score in before.items() if after[way] == score] == []
    assert stale_ways(keys) == set()


DOWNLOAD = "if not os.path.exists('data/rows.txt'):\n    os.makedirs('data'); {}\nscore = read('data/rows.txt') + len(os.listdir('data'))"
OUTPUTS = {
    "log": "print(os.getpid(), file=open('history.txt', 'a')); read('history.txt')",
    "best so far": "seen = os.path.exists('best.json') and read('best.json'); open('best.json', 'w').write('x' * (seen + 1))",
    "replaced": "read('state.txt'); open('state.new', 'w').write(params['way']); os.replace('state.new', 'state.txt')",
    "versions": "os.makedirs('logs', exist_ok=True); os.mkdir(f'logs/version_{len(os.listdir(\"logs\"))}')",
    "download": DOWNLOAD.format("open('data/rows.txt', 'w').write('1')"),
    "native download": DOWNLOAD.replace("data", "fetched").format("native('fetched/rows.txt', '1')"),
    "native cache": "os.path.exists('features.bin') or native('features.bin', '1'); read('features.bin')",
    "cache for later": "os.path.exists('later.bin') or native('later.bin', '1')",
    "parquet cache": "import pandas; os.path.exists('t.parquet') or pandas.DataFrame({'x': [1]}).to_parquet('t.parquet'); pandas.read_parquet('t.parquet')",
    "native rewrite": "native('last.bin', params['way']); read('last.bin')",
    "generated module": "native('generated.py', f'X = {params[\"way\"]!r}'); exec(open('generated.py').read())",
    "redirected": "os.system('date +%N > time.txt'); read('time.txt')",
    "database": "db = sqlite3.connect('study.db'); db.execute('create table if not exists t (x)'); db.execute('insert into t values (1)'); db.commit()",
    "named file": "native(params['path'], params['way'])",
    "named folder": "native(f\"{params['path']}/{params['way']}.txt\", '1')",
    "scratch": "import tempfile\nwith tempfile.TemporaryDirectory() as d: native(d + '/x', '1'); read(d + '/x'); os.listdir(d)",
    "cache beside the data": "os.listdir('images'); open(f\"images/{params['way']}.cache\", 'w').close()",
    "credentials": "os.environ.get('HF_TOKEN'); os.environ.get('DATABASE_URL'); read('api_key.txt')",
    "the job": "[os.environ.get(x) for x in ('SLURM_JOB_ID', 'PWD', 'HOSTNAME', 'TERM')]; dict(os.environ); os.environ.copy(); list(os.environ.items())",
    "processes": "import psutil; psutil.pids()",
    "flag": "os.path.exists('STOP')",
}  # fmt: skip


@pytest.mark.parametrize("recipe", ["function", "script"])
def test_what_trials_write_and_what_differs_in_every_shell_makes_nothing_stale(tmp_path, monkeypatch, recipe):
    paths = {"named file": "scores.txt", "named folder": "dest"}
    ways = {f"{name} {copy}": (code, None, paths.get(name, "")) for copy in (1, 2) for name, code in OUTPUTS.items()}
    keys = make_project(tmp_path, monkeypatch, recipe, ways)
    for name in ("state.txt", "last.bin", "images/1.png", "api_key.txt", "dest/old.txt"):
        write(name, "1")
    os.environ.update(HF_TOKEN="made-up-1", DATABASE_URL="postgresql://me:made-up-1@127.0.0.1/db", SLURM_JOB_ID="1")
    run(keys)
    assert stale_ways(keys) == set()
    os.environ.update(HF_TOKEN="made-up-2", DATABASE_URL="postgresql://me:made-up-2@127.0.0.1/db", SLURM_JOB_ID="2")
    os.environ.update(PWD="/", HOSTNAME="other", TERM="other", LANG="other")
    write("api_key.txt")
    write("STOP", "")
    for folder in ("data", "fetched", "logs"):
        shutil.rmtree(folder)
    for name in ("history.txt", "best.json", "study.db", "scores.txt", "features.bin", "later.bin", "t.parquet"):
        os.unlink(name)
    assert stale_ways(keys) == set()


def function_project(tmp_path, monkeypatch, source, values=(1, 2, 3)):
    monkeypatch.chdir(tmp_path)
    write("train.py", textwrap.dedent(source))
    return {"recipe": "function", "function": "train.py:main", "params": {"x": 0}, "space": {"params.x": list(values)}, "objective": {"minimize": "loss"}}  # fmt: skip


def stale_values(keys):
    return {trial["params"]["params.x"] for trial in plan(keys).trials if trial["stale"]}


def test_an_edit_during_a_run_makes_stale_the_trials_that_read_the_old_content(tmp_path, monkeypatch):
    source = """
    import ctypes
    def main(params, trial):
        score = int(open("data.txt").read())
        if params["x"] == 2:  # stands in for the user
            ctypes.CDLL(None).system(b"echo 5 > data.txt")
        return score
    """
    keys = function_project(tmp_path, monkeypatch, source)
    write("data.txt", "1")
    run(keys)
    assert stale_values(keys) == {1, 2}


def test_a_trial_that_read_only_another_trials_cache_follows_that_trials_inputs(tmp_path, monkeypatch):
    source = """
    import os
    def main(params, trial):
        if not os.path.exists("prepared.txt"):
            open("prepared.txt", "w").write(open("raw.txt").read())
        return int(open("prepared.txt").read())
    """
    keys = function_project(tmp_path, monkeypatch, source)
    write("raw.txt", "1")
    run(keys)
    os.unlink("prepared.txt")
    assert stale_values(keys) == set()
    write("raw.txt", "2")
    assert stale_values(keys) == {1, 2, 3}


def test_a_cached_value_carries_its_reads_to_the_trials_that_use_it(tmp_path, monkeypatch):
    source = """
    def main(params, trial):
        name = f"{params['x'] % 2}.txt"
        return trial.cached(name, lambda: int(open(name).read()))
    """
    keys = function_project(tmp_path, monkeypatch, source)
    write("0.txt", "0")
    write("1.txt", "1")
    run(keys)
    write("1.txt", "5")
    assert stale_values(keys) == {1, 3}


def test_a_compiled_function_can_ask_for_a_variable(tmp_path, monkeypatch):
    source = """
    import os, torch
    @torch.compile(fullgraph=True, backend="eager")
    def scaled(x):
        return x * len(os.environ.get("SCALE", "ab"))
    def main(params, trial):
        return scaled(torch.ones(1)).item()
    """
    assert run(function_project(tmp_path, monkeypatch, source, values=[1])).trials[0]["score"] == 2


def test_an_address_on_s3_is_an_input_unless_trials_write_to_it(tmp_path, monkeypatch, s3):
    source = """
    from orchestrator.store.backends.s3 import S3Files
    def main(params, trial):
        S3Files(params["dest"]).write(str(params["x"]), b"1")
        return int(S3Files(params["data"]).read("rows"))
    """
    keys = function_project(tmp_path, monkeypatch, source, values=[1, 2])
    keys["params"] |= {"data": f"{s3}/data", "dest": f"{s3}/dest"}
    S3Files(f"{s3}/data").write("rows", b"1")
    run(keys)
    assert stale_values(keys) == set()
    S3Files(f"{s3}/data").write("rows", b"2")
    assert stale_values(keys) == {1, 2}


def test_a_data_set_that_comes_from_the_cache_of_datasets_still_counts(tmp_path, monkeypatch):
    source = """
    import datasets
    def main(params, trial):
        return len(datasets.load_dataset("csv", data_files="rows.csv", cache_dir="cache")["train"])
    """
    keys = function_project(tmp_path, monkeypatch, source, values=[1, 2])
    os.environ["HF_HUB_OFFLINE"] = "1"
    write("rows.csv", "x\n1\n")
    run(keys)
    shutil.move("cache", "old cache")
    assert stale_values(keys) == set()
    shutil.move("old cache", "cache")
    write("rows.csv", "x\n1\n2\n")
    assert stale_values(keys) == {1, 2}


def test_a_token_that_the_program_tries_as_a_path_is_not_recorded(tmp_path, monkeypatch):
    source = "import os\ndef main(params, trial): return os.path.isfile(os.environ['MY_TOKEN']) + 0"
    os.environ["MY_TOKEN"] = "made-up-4f9a1c77"
    run(function_project(tmp_path, monkeypatch, source, values=[1]))
    assert not [path for path in Path("runs").rglob("*") if path.is_file() and b"4f9a1c77" in path.read_bytes()]


def test_a_shell_script_that_sets_pythonpath_anew_is_still_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("run.sh", 'PYTHONPATH=lib python train.py "$@"')
    write("train.py", "import helper, sys; print('loss:', helper.load(sys.argv[1][-1]))")
    write("lib/helper.py", "def load(name): return open(f'{name}.txt').read()")
    write("1.txt", "1")
    write("2.txt", "2")
    keys = {"recipe": "script", "command": ["sh", "run.sh"], "space": {"params.x": [1, 2]}, "objective": {"minimize": "loss"}}  # fmt: skip
    run(keys)
    write("2.txt", "3")
    assert stale_values(keys) == {2}


def test_a_wrapped_reader_can_still_be_sent_to_another_process(tmp_path, monkeypatch):
    source = """
    import os, pathlib, pickle, pyarrow.csv, safetensors, torch
    def main(params, trial):
        wrapped = [os.path.exists, pathlib.Path.exists, torch.save, pyarrow.csv.read_csv, safetensors.safe_open]
        return sum(pickle.loads(pickle.dumps(function)) is function for function in wrapped)
    """
    assert run(function_project(tmp_path, monkeypatch, source, values=[1])).trials[0]["score"] == 5


def test_the_store_is_no_part_of_a_listing_of_the_project(tmp_path, monkeypatch):
    keys = function_project(tmp_path, monkeypatch, "import os\ndef main(params, trial): return len(os.listdir())")
    run(keys)
    assert stale_values(keys) == set()
    write("shard-2")
    assert stale_values(keys) == {1, 2, 3}


def test_a_pool_that_lives_on_counts_only_for_the_trials_that_use_it(tmp_path, monkeypatch):
    source = """
    import joblib, pathlib
    def main(params, trial):
        if params["x"] == 2:
            return 0
        return len(joblib.Parallel(2)(joblib.delayed(pathlib.Path("a.txt").read_text)() for _ in range(4))[0])
    """
    keys = function_project(tmp_path, monkeypatch, source)
    write("a.txt", "1")
    run(keys)
    assert stale_values(keys) == set()
    write("a.txt")
    assert stale_values(keys) == {1, 3}


def test_a_named_log_is_an_input_if_trials_only_read_it(tmp_path, monkeypatch):
    source = """
    import ctypes

    def main(params):
        if params["x"] == "written.log":
            library = ctypes.CDLL(None)
            descriptor = library.open(b"written.log", 0o2001)  # O_WRONLY | O_APPEND
            library.write(descriptor, b"line", 4)
            library.close(descriptor)
        return {"loss": 1.0}
    """
    keys = function_project(tmp_path, monkeypatch, source, values=("read.log", "written.log"))
    write("read.log", "first")
    write("written.log", "first")
    run(keys)

    write("read.log")
    write("written.log")

    assert stale_values(keys) == {"read.log"}
