"""Listens to the libraries that training code gives its metrics to. Each is tapped when it is imported.

A script's interpreter loads this package too, under another name, and may be an older one. So it needs only the
standard library, and its imports are relative. Events are dicts that JSON can hold.
"""

from __future__ import annotations

import importlib
import sys

TYPE_CHECKING = False  # importing `typing` would slow each script's start
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

LIGHTNING = ("lightning.pytorch", "pytorch_lightning")
# A library's module, with our module and function for it.
TAPS = {
    "torch.utils.tensorboard.writer": ("scalars", "summary_writer"),
    "tensorboardX.writer": ("scalars", "summary_writer"),
    "tensorboard.summary._writer": ("scalars", "plain_writer"),
    "tensorboard.plugins.scalar.summary_v2": ("scalars", "tensorflow"),
    "tensorflow.python.ops.summary_ops_v2": ("scalars", "tensorflow_writers"),
    "mlflow.tracking.client": ("trackers", "mlflow_client"),
    "mlflow.environment_variables": ("trackers", "mlflow_default"),
    **{f"{package}.loggers.mlflow": ("trackers", "lightning_mlflow_default") for package in LIGHTNING},
    "wandb.sdk.wandb_run": ("trackers", "wandb_run"),
    "hydra.core.utils": ("trackers", "hydra_job"),
    "transformers.trainer_callback": ("trainers", "transformers_trainer"),
    **{f"{package}.trainer.trainer": ("trainers", "lightning_trainer") for package in LIGHTNING},
    **{f"{package}.fabric": ("trainers", "fabric") for package in ("lightning.fabric", "lightning_fabric")},
}
SAVES = {"torch.serialization": ("saves", "torch_save")}


class Listener:
    """`send` is None while nothing listens."""

    def __init__(self) -> None:
        self.send: Callable[[dict[str, Any]], None] | None = None
        self.objectives: tuple[str, ...] = ()
        self.sources: tuple[str, ...] = ()


listener = Listener()


class _Finder:
    """Finds nothing by itself. It has the tap set once the module's own loader has run."""

    def __init__(self, taps: dict[str, tuple[str, str]]) -> None:
        self.taps, self._asking = taps, set()

    def tap(self, module: Any) -> None:
        file, function = self.taps[module.__name__]
        try:
            getattr(importlib.import_module(f".{file}", __name__), function)(module)
        except Exception as error:  # a version that we do not know must still train
            print(f"The sweep cannot listen to {module.__name__}: {error!r}", file=sys.stderr)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.taps or name in self._asking:
            return None
        self._asking.add(name)  # MLflow's own import hook asks all finders too
        try:
            specs = (x.find_spec(name, path, target) for x in sys.meta_path if hasattr(x, "find_spec"))
            spec = next((found for found in specs if found), None)
        finally:
            self._asking.discard(name)
        if spec and spec.has_location:  # the stand-in's modules have none
            spec.loader = _Loader(spec.loader, self.tap)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, tap: Callable[[Any], None]) -> None:
        self._loader, self._tap = loader, tap

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._tap(module)


def install(taps: dict[str, tuple[str, str]] = TAPS) -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, finder := _Finder(taps))
        for name in taps.keys() & sys.modules.keys():
            finder.tap(sys.modules[name])


def install_in_script(folder: str) -> None:
    """`folder` is where the worker that started this process listens."""

    def send(event: dict[str, Any]) -> None:
        from .channel import write

        write(folder, event)

    import marshal

    with open(f"{folder}/settings", "rb") as file:
        listener.objectives, listener.sources = marshal.load(file)
    listener.send = send
    install({**TAPS, **SAVES})
