import ast
import importlib.metadata
import re
import sys
import tomllib

from tests.support.servers import ROOT

# Loaded by a library for one of our features: a quantised model, and the CMA-ES sampler.
INDIRECT = {"accelerate", "bitsandbytes", "cmaes", "torch-neuronx"}
OWN = {"orchestrator", "sweep_taps"}  # the second is the taps' name inside a script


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
