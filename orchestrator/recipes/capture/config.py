"""Defines the `metrics` section that `script` and `function` share."""

from typing import Annotated, Literal, get_args

from pydantic import BeforeValidator, WithJsonSchema

from orchestrator.core.config import Section, as_list, key

Source = Literal["output", "wandb", "trainer", "lightning", "mlflow", "tensorboard", "hydra"]
SOURCES: tuple[str, ...] = get_args(Source)
Sources = Annotated[list[Source], BeforeValidator(as_list), WithJsonSchema({"type": ["array", "string"]})]


class Metrics(Section):
    """The sources of a program's metrics."""

    sources: Sources | None = key(
        None,
        f"The sources that are read, in order of trust. By default all that apply of {', '.join(SOURCES)}.",
        alias="from",
    )
