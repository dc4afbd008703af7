"""Registers a sweep's weights in MLflow's model registry."""

from mlflow.exceptions import MlflowException

from orchestrator.tracking.mlflow.adapter import MlflowAdapter
from orchestrator.tracking.models import ModelContent, TrackedModel

EXPORTED_MODEL = "exported"  # the name of a logged model that was made only to be registered
IDENTITY_TAG = "sweep.export"


def find_version(adapter: MlflowAdapter, name: str, identity: str) -> str | None:
    """Return the number of the version under a name that holds the export with this identity, if there is one."""
    query = f"name = '{name}' AND tags.`{IDENTITY_TAG}` = '{identity}'"
    versions = adapter.connection.search("search_model_versions", query)
    return next((str(version.version) for version in versions), None)


def add_version(
    adapter: MlflowAdapter, name: str, content: ModelContent, *, run_id: str, description: str, tags: dict[str, str]
) -> str:
    """Register a model as a new version, and return its number. The winner's own model is used, and not copied."""
    connection = adapter.connection
    try:
        connection.call("create_registered_model", name)
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS"):
            raise
    model = _logged_model(adapter, run_id, content)
    # With models:/ID as the source, MLflow would look that id up in the process's default tracking store.
    version = connection.call(
        "create_model_version", name, model.artifacts, run_id, tags, description=description, model_id=model.id
    )
    return str(version.version)


def _logged_model(adapter: MlflowAdapter, run_id: str, content: ModelContent) -> TrackedModel:
    models = adapter.models()
    held = (model for model in models.find() or () if model.key == content.key and model.run_id == run_id)
    return next(held, None) or models.add(EXPORTED_MODEL, run_id, content)
