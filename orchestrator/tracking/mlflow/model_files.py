"""Writes the files that make a folder of weights an MLflow model, without loading the weights or their libraries."""

from pathlib import Path

import yaml
from mlflow.models import Model, ModelSignature
from mlflow.types.schema import Array, ColSpec, DataType, ParamSchema, ParamSpec, Schema

from orchestrator.core.values import digest
from orchestrator.recipes.serving import ServedModel
from orchestrator.tracking.models import ModelContent

WEIGHTS_FOLDER = "weights"
CODE_FOLDER = "code"
PARAM_TYPES = {str: DataType.string, int: DataType.long, float: DataType.double, bool: DataType.boolean}
OUTPUT_TYPES = {"text": DataType.string, "texts": Array(DataType.string), "number": DataType.double}


def write_model_files(content: ModelContent, model_id: str, run_id: str, folder: Path) -> None:
    """Write all of a model but its weights into a folder: MLmodel, the loader, and its environment."""
    served = content.served
    source = served.loader.read_text(encoding="utf-8")
    # A process imports each name once, and may load models of several recipes and releases.
    module = f"sweep_loader_{digest(source)}"
    (folder / CODE_FOLDER).mkdir()
    (folder / CODE_FOLDER / f"{module}.py").write_text(source, encoding="utf-8")

    model = Model(run_id=run_id, model_id=model_id, signature=_signature(served))
    model.add_flavor(
        "python_function",
        loader_module=module,
        code=CODE_FOLDER,
        data=WEIGHTS_FOLDER,
        config=dict(served.settings),
        env={"conda": "conda.yaml", "virtualenv": "python_env.yaml"},
        python_version=content.python_version,
    )
    model.save(folder / "MLmodel")

    virtual_environment = {
        "python": content.python_version,
        "build_dependencies": ["pip", "setuptools", "wheel"],
        "dependencies": ["-r requirements.txt"],
    }
    conda_environment = {
        "name": "mlflow-env",
        "channels": ["conda-forge"],
        "dependencies": [f"python={content.python_version}", "pip", {"pip": content.requirements}],
    }
    (folder / "requirements.txt").write_text("".join(f"{line}\n" for line in content.requirements))
    (folder / "python_env.yaml").write_text(yaml.safe_dump(virtual_environment))
    (folder / "conda.yaml").write_text(yaml.safe_dump(conda_environment))


def _signature(served: ServedModel) -> ModelSignature:
    """Return a model's signature. Its columns have no names, since MLflow would then refuse a plain list of texts."""
    params = [ParamSpec(name, PARAM_TYPES[type(default)], default) for name, default in served.params.items()]
    return ModelSignature(
        inputs=Schema([ColSpec(DataType.string) for _ in range(served.texts_per_row)]),
        outputs=Schema([ColSpec(OUTPUT_TYPES[served.output])]),
        params=ParamSchema(params) if params else None,
    )
