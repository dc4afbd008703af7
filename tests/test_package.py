import ast
import importlib.metadata
import pkgutil
import re
import sys
import tomllib
from types import ModuleType

import orchestrator
from tests.support.servers import ROOT

# Loaded by a library for one of our features: a quantised model, and the CMA-ES sampler.
INDIRECT = {"accelerate", "bitsandbytes", "cmaes", "torch-neuronx"}
# The second is the taps' name inside a script, and the third exists only for type checkers.
OWN = {"orchestrator", "sweep_taps", "_typeshed"}


def normal(name):
    return re.match(r"[\w.-]+", name)[0].lower().replace("_", "-")


def test_what_is_imported_is_declared_and_nothing_else():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [x for name, listed in project["optional-dependencies"].items() if name != "dev" for x in listed]
    declared, modules = set(map(normal, project["dependencies"] + extras)), set()
    for path in (ROOT / "orchestrator").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
                modules |= {getattr(node, "module", alias.name).partition(".")[0] for alias in node.names}
    providers = importlib.metadata.packages_distributions()
    foreign = [set(map(normal, providers[x])) for x in modules - sys.stdlib_module_names - OWN]
    assert [names for names in foreign if not names & declared] == []
    assert declared - set().union(*foreign) <= INDIRECT


def test_the_public_names_are_what_they_say_after_every_package_is_imported():
    for package in pkgutil.iter_modules(orchestrator.__path__):
        if package.ispkg:
            importlib.import_module(f"orchestrator.{package.name}")
    assert type(orchestrator) is ModuleType
    assert [getattr(orchestrator, name).__name__ for name in orchestrator.__all__] == orchestrator.__all__
    assert issubclass(orchestrator.SpecError, orchestrator.SweepError)


def test_the_version_is_the_projects_and_leads_the_changelog():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert orchestrator.__version__ == version
    assert re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == version


def test_a_plan_and_results_tell_which_fields_they_have(folder):
    spec = folder.function("def main(params): return 1", space={"params.x": [1, 2]})
    for document, field in ((orchestrator.plan(spec), "total"), (orchestrator.results(spec), "best")):
        assert field in document and "missing" not in document
        assert dict(document) == document.to_json()
