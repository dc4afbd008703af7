"""Ray's private parts: the hooks fit the installed version, and a sweep runs without them."""

import dataclasses
import re

import pytest
import ray

from orchestrator.cluster import hooks
from tests.support.servers import ROOT

# Its score says whether the worker is a fork, which keeps the command line of the embedded cluster's head.
TELLS_OF_FORKS = """
import psutil, torch, torch.distributed as dist

def main(params, trial):
    dist.all_reduce(total := torch.ones(1))
    return {"loss": params["x"] * total.item(), "forked": "orchestrator.cluster.head" in psutil.Process().parent().cmdline()}
"""
SPEC = {"space": {"params.x": [1, 2]}, "resources": {"workers": 2, "cpus": 0.5}, "limits": {"concurrency": 1}}


def test_every_hook_fits_the_ray_that_is_installed():
    assert hooks.is_tested() and [hook.missing_name for hook in hooks.HOOKS if not hook.on] == []
    assert f'"ray[default,train,tune]~={hooks.TESTED}.0"' in (ROOT / "pyproject.toml").read_text()


def test_no_other_module_names_a_private_part_of_ray():
    sources = [x for x in (ROOT / "orchestrator").rglob("*.py") if x.parent.name != "hooks"]
    assert sources and [x for x in sources if re.search(r"\bray(\.\w+)*\._[a-z]|__ray_", x.read_text())] == []


@pytest.mark.parametrize("name", ["ray._private.worker:gone", "ray._private.gone:name", "ray.tune:Trainable.gone"])
def test_a_hook_that_no_longer_fits_says_what_is_lost(monkeypatch, caplog, name):
    monkeypatch.setattr(hooks, "HOOKS", [broken := dataclasses.replace(hooks.QUIET, needs=(name,))])
    hooks.warn_of_missing_names()
    assert not broken.on and caplog.messages == [
        f"Ray {ray.__version__} has no {name}, so this run goes without {broken.benefit}."
    ]


def test_an_untested_version_keeps_only_the_hooks_that_buy_more_than_comfort(monkeypatch):
    monkeypatch.setattr(ray, "__version__", "2.610.0")
    kept = {
        hooks.ABORT,
        hooks.NO_STANDING_REQUEST,
        hooks.NODE_TYPES,
        hooks.DRAINS,
        hooks.SHARES,
        hooks.NO_AUTO_START,
        hooks.SESSIONS,
    }
    assert {hook for hook in hooks.HOOKS if hook.on} == kept


@pytest.mark.parametrize("fork", ["0", "1"])
@pytest.mark.long
def test_workers_start_in_rays_own_way_with_sweep_fork_0(folder, fork):
    folder.env["SWEEP_FORK"] = fork
    folder.function(TELLS_OF_FORKS, **SPEC)
    assert [x["metrics"] for x in folder.run().trials] == [{"loss": x, "forked": int(fork)} for x in (2, 4)]


@pytest.mark.long
def test_an_untested_version_is_named_first_and_runs_the_sweep_even_if_no_hook_fits(folder):
    source = "from orchestrator.cluster import hooks\nhooks.TESTED = '1.0'\nhooks.Hook.missing_name = 'such.part'"
    folder.write("site/sitecustomize.py", source)  # so that it holds in every process
    folder.env["PYTHONPATH"] = str(folder.folder / "site")
    folder.function(TELLS_OF_FORKS, **SPEC)
    finished = folder.run()
    assert f"This is Ray {ray.__version__}, and only 1.0 has been tested" in finished.err.splitlines()[0]
    assert f"has no such.part, so this run goes without {hooks.ABORT.benefit}" in finished.err
    assert [x["metrics"] for x in finished.trials] == [{"loss": x, "forked": 0} for x in (2, 4)]
