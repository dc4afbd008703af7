"""Turns a Hydra multirun, or the config of its Optuna sweeper, into a spec. This is `sweep import hydra`."""

import importlib.util

from orchestrator.core.errors import SpecError

if importlib.util.find_spec("hydra") is None:
    raise SpecError("A Hydra config is composed by Hydra itself: pip install hydra-core")
