"""Listens to the libraries that training code gives its metrics to. A tap wraps a library's calls at its import.

A script's interpreter loads this package too, under another name, and may be an older one. So it needs only the
standard library, and its imports are relative. Events are dicts that JSON can hold. The libraries' own objects are
typed `Any`, since their classes differ between versions.
"""

from __future__ import annotations

import importlib
import sys

from . import files

TYPE_CHECKING = False  # importing `typing` would slow each script's start
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.abc import Loader
    from importlib.machinery import ModuleSpec
    from types import ModuleType

    from .events import Event

LIGHTNING = ("lightning.pytorch", "pytorch_lightning")
FABRIC = ("lightning.fabric", "lightning_fabric")
# For each module of a library: our module, and the function in it that taps the library.
TAPS = {
    "torch.utils.tensorboard.writer": ("scalars", "tap_summary_writer"),
    "tensorboardX.writer": ("scalars", "tap_summary_writer"),
    "tensorboard.summary._writer": ("scalars", "tap_plain_writer"),
    "tensorboard.plugins.scalar.summary_v2": ("scalars", "tap_tensorflow_scalars"),
    "tensorflow.python.ops.summary_ops_v2": ("scalars", "tap_tensorflow_writers"),
    "mlflow.tracking.client": ("trackers", "tap_mlflow_client"),
    "mlflow.environment_variables": ("trackers", "set_mlflow_default"),
    **{f"{package}.loggers.mlflow": ("trackers", "set_lightning_mlflow_default") for package in LIGHTNING},
    "wandb.sdk.wandb_run": ("trackers", "tap_wandb_run"),
    "hydra.core.utils": ("trackers", "tap_hydra_job"),
    "transformers.trainer": ("trainers", "tap_transformers_data"),
    "transformers.trainer_callback": ("trainers", "tap_transformers_trainer"),
    **{f"{package}.trainer.trainer": ("trainers", "tap_lightning_trainer") for package in LIGHTNING},
    **{f"{package}.fabric": ("trainers", "tap_fabric") for package in FABRIC},
    "torch.optim": ("best_state", "tap_torch"),
    "torch.optim.lr_scheduler": ("mutated_values", "tap_optimizers"),
    "xgboost.callback": ("best_state", "tap_xgboost"),
    "lightgbm.callback": ("best_state", "tap_lightgbm"),
    "catboost": ("best_state", "tap_catboost"),
    **dict.fromkeys(files.TAPPED_MODULES, ("files", "tap_files")),
}
SCRIPT_ONLY_TAPS = {
    "hydra._internal.config_repository": ("hydra_plugins", "tap_config_repository"),
    "torch.serialization": ("saves", "tap_torch_save"),
    **{f"{package}.utilities.cloud_io": ("saves", "tap_fabric_save") for package in FABRIC},
    "torch.multiprocessing.spawn": ("ranks", "tap_spawn"),
}


class Listener:
    """The receiver of the taps' events, with what the running trial wants of them."""

    def __init__(self) -> None:
        self.send: Callable[[Event], None] | None = None  # None while nothing listens
        self.objectives: tuple[str, ...] = ()
        self.sources: tuple[str, ...] = ()


listener = Listener()


class _TappingFinder:
    """An import hook that lets the other finders find a module, and has it tapped once it is loaded."""

    def __init__(self, taps: dict[str, tuple[str, str]]) -> None:
        self._taps = taps
        self._being_found: set[str] = set()

    def tap(self, module: ModuleType) -> None:
        """Call our function for a library's module that has just been loaded."""
        tap_module, tap_function = self._taps[module.__name__]
        try:
            set_tap = getattr(importlib.import_module(f".{tap_module}", __name__), tap_function)
            set_tap(module)
        except Exception as error:  # a version that we do not know must still train
            print(f"The sweep cannot listen to {module.__name__}: {error!r}", file=sys.stderr)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Return the spec of a module that has a tap, with its loader wrapped, and None for any other module."""
        if name not in self._taps or name in self._being_found:
            return None
        self._being_found.add(name)  # MLflow's own import hook asks all finders too
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            specs = (finder.find_spec(name, path, target) for finder in finders)
            spec = next(filter(None, specs), None)
        finally:
            self._being_found.discard(name)
        if spec and spec.has_location:  # the wandb stand-in's modules have none
            spec.loader = _TappingLoader(spec.loader, self.tap)  # type: ignore[assignment, arg-type]
        return spec


class _TappingLoader:
    """Runs a module with its own loader, and then taps it."""

    def __init__(self, loader: Loader, tap: Callable[[ModuleType], None]) -> None:
        self._loader = loader
        self._tap = tap

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__spec__.loader = self._loader  # type: ignore[union-attr]
        module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._tap(module)


def install(taps: dict[str, tuple[str, str]] = TAPS) -> None:
    """Tap the libraries that are imported already, and the others when they are. A second call does nothing."""
    if any(isinstance(finder, _TappingFinder) for finder in sys.meta_path):
        return
    finder = _TappingFinder(taps)
    sys.meta_path.insert(0, finder)
    for name in taps.keys() & sys.modules.keys():
        finder.tap(sys.modules[name])


def install_in_script(folder: str) -> None:
    """Install the taps in a script's interpreter. `folder` is where the worker that started it listens."""
    import marshal

    def send(event: Event) -> None:
        from .channel import write_event  # only now, since it imports json

        write_event(folder, event)

    with open(f"{folder}/settings", "rb") as file:
        listener.objectives, listener.sources = marshal.load(file)
    listener.send = send
    importlib.import_module(".saving", __name__).hold_before_saves()
    install({**TAPS, **SCRIPT_ONLY_TAPS})
