"""The key `config`, from the plan to the export."""

import tomllib
from types import SimpleNamespace

import pytest
import yaml

from orchestrator.core.errors import SpecError
from orchestrator.recipes.script.config_files import trial_copy
from orchestrator.reporting.export import Export
from orchestrator.spec.loading import from_document, load
from orchestrator.spec.merging import read_document
from tests.recipes.script.conftest import BASE
from tests.support import piped

TRAIN = """
    import os, sys, yaml
    def read(path):
        config = yaml.safe_load(open(path))
        base = config.pop("_base_", None)
        return (read(os.path.join(os.path.dirname(path), base)) if base else {}) | config
    path, = sys.argv[1:]
    config = read(path)
    open("runs.log", "a").write(os.path.basename(path) + "\\n")
    open("conf/exp/train.yaml", "a").write(config.get("append", ""))
    print(f"loss={config['optim']['lr'] + config['offset']}")
"""
KEYS = {**BASE, "config": "conf/exp/train.yaml", "space": {"params.optim.lr": [1e-5, 0.5]}}


@pytest.fixture
def project(folder):
    folder.write("train.py", TRAIN)
    folder.write("conf/base.yaml", "offset: 1\n")
    folder.write("conf/exp/train.yaml", "_base_: ../base.yaml\noptim: {lr: 9, name: adam}\napi_key: sk-abc123def\n")
    return folder


def run(project, keys):
    return piped.run_sweep(project.folder, keys).outcome


def scores(outcome):
    return sorted(record.reports[-1].metrics["loss"] for record in outcome.records)


def refusal(**keys):
    with pytest.raises(SpecError) as caught:
        load({"name": "s", **KEYS, **keys})
    return str(caught.value)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, ["COPY"]),
        ({"command": "python train.py --config={trial.config} last"}, ["--config=COPY", "last"]),
        ({"command": "python train.py -c ./my.toml last"}, ["-c", "COPY", "last"]),
        ({"command": ["bash", "-c", "python train.py my.toml"]}, ["COPY"]),
        ({"command": "python train.py --config", "arguments": "equals"}, ["--config", "COPY", "--lr=2"]),
    ],
)
def test_where_the_copy_goes(scripts, folder, keys, expected):
    folder.write("my.toml", "lr = 1\n")
    seen = scripts.echo(config="my.toml", params={"lr": 2}, **keys)
    copy = seen["env"]["SWEEP_TRIAL_CONFIG"]
    assert copy.endswith("/my.toml") and seen["argv"] == [word.replace("COPY", copy) for word in expected]
    assert tomllib.loads((folder.folder / "my.toml").read_text()) == {"lr": 1}


@pytest.mark.parametrize("style", ["json", "json_file"])
def test_small_numbers_in_json_are_numbers_to_yaml(scripts, style):
    source = """
        import os, sys, yaml
        given = yaml.safe_load(open(sys.argv[1]) if os.path.exists(sys.argv[1]) else sys.argv[1])
        assert given == yaml.safe_load(open(os.environ["SWEEP_PARAMS_FILE"])) == {"lr": 1e-5, "text": "1e-5"}
        print("loss=1")
    """
    assert scripts.run(source, arguments=style, params={"lr": 1e-5, "text": "1e-5"}).curve() == [(1, 1)]


def test_a_sweep_its_reruns_and_its_export(project):
    keys = KEYS | {"params": {"seed": "{trial.seed}"}}
    outcome = run(project, keys)
    assert scores(outcome) == [1.00001, 1.5] and project.lines("runs.log") == ["train.yaml"] * 2
    run(project, keys)
    assert len(project.lines("runs.log")) == 2

    project.write("conf/base.yaml", "offset: 2\n")  # which the trials have read through a link
    outcome = run(project, keys)
    assert scores(outcome) == [2.00001, 2.5]

    export = Export(outcome, project.folder / "best")
    assert load(export.spec).cells[0].first.id == outcome.best
    (project.folder / "conf/exp/train.yaml").unlink()
    export.write(None)
    assert yaml.safe_load((project.folder / "best/train.yaml").read_text()) == {
        "_base_": "../base.yaml",
        "optim": {"lr": 1e-5, "name": "adam"},
        "api_key": "REDACTED",
        "seed": 0,
    }
    stored = [path for path in (project.folder / "runs").rglob("*") if path.is_file()]
    assert not any(b"sk-abc123def" in path.read_bytes() for path in stored)


def test_an_edit_during_the_run_changes_no_trial(project):
    keys = KEYS | {"params": {"append": "offset: [broken\n"}, "space": {"params.optim.lr": {"uniform": [0, 1]}}}
    outcome = run(project, keys | {"search": {"trials": 3}})
    assert [record.state for record in outcome.records] == ["completed"] * 3
    assert all(1 < score < 2 for score in scores(outcome))


def test_a_node_that_lacks_the_files_gets_those_under_code(tmp_path):
    project, scratch = tmp_path / "project", tmp_path / "scratch"
    (project / "shared").mkdir(parents=True)
    scratch.mkdir()
    inputs = SimpleNamespace(copy={f"{project}/shared/base.yaml": b"a: 1"})
    path = f"{project}/conf/train.yaml"
    trial_copy.write(path, "b: 2", SimpleNamespace(context=SimpleNamespace(inputs=inputs)), project, scratch)
    copy = trial_copy.location(path, scratch)
    assert (copy.read_text(), (copy.parent / "../shared/base.yaml").read_text()) == ("b: 2", "a: 1")
    assert list(project.rglob("*")) == [project / "shared"]


def test_the_content_counts_in_the_id(project):
    def first(**keys):
        return load({"name": "s", **KEYS, **keys}).cells[0].first.id

    before = first()
    assert first(arguments="none") == before != first(arguments="equals")
    running = load({"name": "s", **KEYS})
    project.write("conf/exp/train.yaml", "optim: {lr: 8}\n")
    assert first() != before
    updated = from_document(read_document({"name": "s", **KEYS}, ()), running.builder.finder.continued())
    assert updated.cells[0].first.id == before


def test_refusals(project):
    project.write("broken.json", '{\n"a" 1}')
    project.write("plain.toml", "")
    project.write("plain.ini", "")
    assert "config is absent.yaml, which does not exist" in refusal(config="absent.yaml")
    assert "broken.json:2: Expecting ':' delimiter." in refusal(config="broken.json")
    assert "ends in one of .yaml, .yml, .toml, .json" in refusal(config="plain.ini")
    assert "params.a holds null, but plain.toml is TOML" in refusal(config="plain.toml", params={"a": [None]})
    assert "Did you mean params.optim.lr?" in refusal(space={"params.lr": [1, 2]})
    assert "there is no `config`" in refusal(config=None, command="python train.py {trial.config}")
    searched = {"config": {"choice": ["plain.toml", KEYS["config"]]}}
    assert "space.config cannot change in mid-run" in refusal(space=searched, scheduler="pbt")


def test_an_output_folder_that_the_file_fixes_gets_a_warning(project):
    project.write("c.yaml", "{output_dir: saves/a, overwrite_output_dir: true}")
    keys = {"name": "s", **KEYS, "config": "c.yaml"}
    assert "config sends the output of several trials to saves/a" in str(load(keys).warnings)
    assert not load(keys | {"params": {"output_dir": "{trial.folder}"}}).warnings
