"""Stands in for the configs of Hydra's sweeper and launcher plug-ins, so that a config which selects one composes.

A trial uses neither a sweeper nor a launcher, and the Optuna sweeper cannot be installed beside our version of Optuna.
The values are the plug-ins' own defaults.
"""

from __future__ import annotations

import functools
from typing import Any

OPTUNA_SWEEPER = "hydra/sweeper/optuna"
PARZEN_ESTIMATOR = {
    "seed": None,
    "consider_prior": True,
    "prior_weight": 1.0,
    "consider_magic_clip": True,
    "consider_endpoints": False,
    "n_startup_trials": 10,
}
SUBMITIT = {
    "submitit_folder": "${hydra.sweep.dir}/.submitit/%j",
    "timeout_min": 60,
    "cpus_per_task": None,
    "gpus_per_node": None,
    "tasks_per_node": 1,
    "mem_gb": None,
    "nodes": 1,
    "name": "${hydra.job.name}",
    "stderr_to_stdout": False,
}
SLURM_SETTINGS = "partition qos comment constraint exclude gres cpus_per_gpu gpus_per_task mem_per_gpu mem_per_cpu"
PLUGIN_CONFIGS: dict[str, dict[str, Any]] = {
    OPTUNA_SWEEPER: {
        "_target_": "hydra_plugins.hydra_optuna_sweeper.optuna_sweeper.OptunaSweeper",
        "defaults": [{"sampler": "tpe"}],
        "direction": "minimize",
        "storage": None,
        "study_name": None,
        "n_trials": 20,
        "n_jobs": 2,
        "max_failure_rate": 0.0,
        "search_space": None,
        "params": None,
        "custom_search_space": None,
    },
    "hydra/sweeper/sampler/tpe": {
        "_target_": "optuna.samplers.TPESampler",
        **PARZEN_ESTIMATOR,
        "n_ei_candidates": 24,
        "multivariate": False,
        "warn_independent_sampling": True,
    },
    "hydra/sweeper/sampler/motpe": {
        "_target_": "optuna.samplers.MOTPESampler",
        **PARZEN_ESTIMATOR,
        "n_ehvi_candidates": 24,
    },
    "hydra/sweeper/sampler/random": {"_target_": "optuna.samplers.RandomSampler", "seed": None},
    "hydra/sweeper/sampler/grid": {"_target_": "optuna.samplers.GridSampler", "_partial_": True},
    "hydra/sweeper/sampler/cmaes": {
        "_target_": "optuna.samplers.CmaEsSampler",
        **dict.fromkeys(("seed", "x0", "sigma0", "independent_sampler", "restart_strategy", "source_trials")),
        "warn_independent_sampling": True,
        "consider_pruned_trials": False,
        "inc_popsize": 2,
        "use_separable_cma": False,
    },
    "hydra/sweeper/sampler/nsgaii": {
        "_target_": "optuna.samplers.NSGAIISampler",
        **dict.fromkeys(("seed", "mutation_prob", "constraints_func")),
        "population_size": 50,
        "crossover_prob": 0.9,
        "swapping_prob": 0.5,
    },
    "hydra/sweeper/ax": {"_target_": "hydra_plugins.hydra_ax_sweeper.ax_sweeper.AxSweeper"},
    "hydra/sweeper/nevergrad": {"_target_": "hydra_plugins.hydra_nevergrad_sweeper.nevergrad_sweeper.NevergradSweeper"},
    "hydra/launcher/submitit_local": {
        "_target_": "hydra_plugins.hydra_submitit_launcher.submitit_launcher.LocalLauncher",
        **SUBMITIT,
    },
    "hydra/launcher/submitit_slurm": {
        "_target_": "hydra_plugins.hydra_submitit_launcher.submitit_launcher.SlurmLauncher",
        **SUBMITIT,
        **dict.fromkeys((*SLURM_SETTINGS.split(), "account", "setup")),
        "signal_delay_s": 120,
        "max_num_timeout": 0,
        "additional_parameters": {},
        "array_parallelism": 256,
    },
    "hydra/launcher/joblib": {
        "_target_": "hydra_plugins.hydra_joblib_launcher.joblib_launcher.JoblibLauncher",
        **dict.fromkeys(("backend", "require", "timeout", "temp_folder", "max_nbytes")),
        "n_jobs": -1,
        "prefer": "processes",
        "verbose": 0,
        "pre_dispatch": "2*n_jobs",
        "batch_size": "auto",
        "mmap_mode": "r",
    },
    "hydra/launcher/ray": {"_target_": "hydra_plugins.hydra_ray_launcher.ray_launcher.RayLauncher"},
    "hydra/launcher/ray_aws": {"_target_": "hydra_plugins.hydra_ray_launcher.ray_aws_launcher.RayAWSLauncher"},
    "hydra/launcher/rq": {"_target_": "hydra_plugins.hydra_rq_launcher.rq_launcher.RQLauncher"},
}


def store_config(path: str, config: dict[str, Any]) -> None:
    """Add a config to Hydra's store, under a path such as `hydra/sweeper/optuna`."""
    from hydra.core.config_store import ConfigStore

    group, _, name = path.rpartition("/")
    ConfigStore.instance().store(group=group or None, name=name, node=config, provider="sweep")


def tap_config_repository(module: Any) -> None:
    """Once Hydra looks for a plug-in's config and finds none, give it a stand-in for each one that it lacks."""
    real_load_config = module.ConfigRepository.load_config

    @functools.wraps(real_load_config)
    def load_config(repository: Any, config_path: str) -> object:
        if config_path in PLUGIN_CONFIGS and not repository.config_exists(config_path):
            for path, config in PLUGIN_CONFIGS.items():
                if not repository.config_exists(path):
                    store_config(path, config)
        return real_load_config(repository, config_path)

    module.ConfigRepository.load_config = load_config
