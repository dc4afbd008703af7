"""Registers an exported trial in MLflow's model registry, for `sweep export --register`."""

import contextlib
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from orchestrator.commands import mlflow_sync
from orchestrator.core.errors import SpecError, SweepError
from orchestrator.outcomes.weights import Weights
from orchestrator.reporting.export import Export
from orchestrator.spec.settings import Tracking
from orchestrator.tracking import ownership
from orchestrator.tracking.adapter import PARENT_KEY, Job, TrackedRun, ignore_news
from orchestrator.tracking.direct_use import direct_use
from orchestrator.tracking.mlflow.target import require_password, target
from orchestrator.tracking.models import model_content
from orchestrator.tracking.tracked_sweep import run_key
from orchestrator.tracking.trial_files import as_local_folder

if TYPE_CHECKING:
    from orchestrator.tracking.mlflow.adapter import MlflowAdapter

MODEL_NAME = re.compile(r"\w([\w .-]{0,253}\w)?")  # any other character may mean something in a URI or a search


class RegisteredVersion(NamedTuple):
    """A version in the model registry."""

    uri: str  # models:/NAME/VERSION
    is_new: bool
    tracking_uri: str  # of its MLflow, without a password


class Registration:
    """The registration of one export. Making one writes nothing, and raises SpecError if it cannot be done."""

    def __init__(self, export: Export, name: str, tracking: Tracking) -> None:
        outcome = export.outcome
        if not MODEL_NAME.fullmatch(name):
            raise SpecError(
                f"{name!r} cannot name a registered model. Use up to 255 letters, digits and underscores, "
                "with dots, dashes or spaces between them."
            )
        if not outcome.recipe.serves_model:
            raise SpecError(
                f"The recipe {outcome.recipe.name} does not say how its weights make predictions, so they are no "
                "MLflow model. Export them with --to, and log them with MLflow's flavor for your library."
            )
        if not tracking.enabled:
            raise SpecError(
                f"{outcome.name} has `tracking: false`, so it has no MLflow to register a model in. "
                "Add the override tracking=true."
            )
        self._export = export
        self._name = name
        self._store = outcome.store
        self._target = target(tracking, self._store.location)
        require_password(self._target.uri)
        written = self._store.tracked()
        if written.get("uri") == self._target.shown and not tracking.experiment:  # an override may have named it
            tracking = tracking.model_copy(update={"experiment": written.get("experiment_name")})
        self._tracking = tracking

    def prepare(self, identity: str) -> RegisteredVersion | None:
        """Bring MLflow up to date, and return the version that holds the export with this identity, if there is one.

        Raises SweepError if MLflow does not answer, so call this before any training.
        """
        with self._open() as (adapter, _):
            from orchestrator.tracking.mlflow import registry

            if adapter.models().find() is None:
                raise SweepError("its server is older than MLflow 3")
            number = registry.find_version(adapter, self._name, identity)
        mlflow_sync.catch_up(self._store, self._tracking)
        return self._version(number, is_new=False) if number else None

    def register(self, weights: Weights, identity: str) -> RegisteredVersion:
        """Add a version that holds these weights."""
        from orchestrator.tracking.mlflow import registry

        export = self._export
        record = export.record
        tags = {"sweep.name": self._store.name, "sweep.trial": record.id, registry.IDENTITY_TAG: identity}
        description = " ".join(export.describe(weights))
        with as_local_folder(weights.outcome.store, weights.folder, ignore_news) as folder:
            content = model_content(weights, folder, record.params, record.id)
            if content is None:
                raise SpecError(f"Trial {record.id} has trained no weights of its own, so it has no model to register.")
            with self._open() as (adapter, runs):
                # The trial's run shows the scores of its own weights, so other weights belong to the sweep's run.
                own_run = runs.get(run_key(record)) if weights.record is record else None
                run = own_run or runs[PARENT_KEY]
                number = registry.add_version(
                    adapter, self._name, content, run_id=run.id, description=description, tags=tags
                )
        return self._version(number, is_new=True)

    def _version(self, number: str, is_new: bool) -> RegisteredVersion:
        return RegisteredVersion(uri=f"models:/{self._name}/{number}", is_new=is_new, tracking_uri=self._target.shown)

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple["MlflowAdapter", dict[str, TrackedRun]]]:
        """Yield the adapter and the sweep's runs. Any error in the block becomes a SweepError that names MLflow."""
        store = self._store
        experiment = self._tracking.experiment or store.name
        job = Job(store=store.location, name=store.name, uri=self._target.uri, experiment=experiment)
        with direct_use(self._target, "cannot register the model"):
            from orchestrator.tracking.mlflow.adapter import MlflowAdapter

            adapter = MlflowAdapter(job, ignore_news)
            _, runs = ownership.open_runs(adapter, store, self._export.outcome.history)
            yield adapter, runs
