"""Every example plans and fits the schema, and the generated pages are current."""

import re
import shutil

import jsonschema
import pytest
import yaml

import orchestrator
from orchestrator.recipes import registry
from orchestrator.spec import key_docs
from orchestrator.spec.schema import schema
from tests.support.servers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FILES = sorted(path.relative_to(ROOT) for folder in ("sweeps", "experiments") for path in ROOT.glob(f"{folder}/*.yaml"))
BLOCKS = {
    f"{page.name}-{number}": block
    for page in PAGES
    for number, block in enumerate(re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL))
    if re.search(r"^(recipe|extends):", block, re.MULTILINE)
}
TABLE = "id,parent_id,text,label,instruction,output\n" + "".join(
    f"{n},{n - 1 if n % 2 else ''},good {n},{n % 2},hello {n},hi\n" for n in range(20)
)


@pytest.fixture(scope="module")
def validator():
    jsonschema.Draft202012Validator.check_schema(generated := schema())
    return jsonschema.Draft202012Validator(generated)


@pytest.fixture
def check(folder, validator):
    for name in ("sweeps", "experiments"):
        shutil.copytree(ROOT / name, folder.folder / name)
    folder.write("runs/demo.txt", "text")
    folder.write("sweeps/conf/config.yaml", "lr: 1")
    folder.write("sweeps/lora_sft.yaml", "learning_rate: 1.0e-4")

    def check(path):
        text = (folder.folder / path).read_text()
        for name in re.findall(r"[\w/]+\.(?:py|csv|txt)\b", text):
            content = TABLE if name.endswith("csv") else "def main(params, trial): pass"
            folder.write(str((folder.folder / path).parent / name.lstrip("/")), content)
        validator.validate(yaml.safe_load(text))
        assert orchestrator.plan(path).total >= 1

    return check


@pytest.mark.parametrize("path", FILES, ids=str)
def test_example_files(check, path):
    check(path)


@pytest.mark.parametrize("name", BLOCKS)
def test_specs_in_the_docs(check, folder, name):
    folder.write("sweeps/example.yaml", BLOCKS[name])
    check("sweeps/example.yaml")


@pytest.mark.parametrize("recipe", registry.names())
def test_starters(check, folder, recipe):
    starter = folder.sweep("init", recipe).out
    assert len(starter.splitlines()) <= 30
    folder.write("starter.yaml", starter)
    check("starter.yaml")


@pytest.mark.parametrize(
    "wrong",
    [{"model": {"widht": 1}}, {"train.batch_size": "many"}, {"scheduler": "best"}, {"space": {"seed": {"int": [1]}}}],
)
def test_the_schema_refuses_mistakes(validator, wrong):
    assert not validator.is_valid(wrong)


def test_the_key_reference_is_current():
    assert (ROOT / "docs/keys.md").read_text() == key_docs.markdown(), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
