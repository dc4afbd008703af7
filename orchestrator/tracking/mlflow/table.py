"""A sweep's own table in MLflow's UI: a saved view of the experiment, which the UI keeps in one of its tags."""

import json

from orchestrator.core.values import digest
from orchestrator.tracking.mlflow.target import LONGEST_TAG

MOST_COLUMNS = 30


def _key(uid: str) -> str:
    return f"sweep-{digest(uid, 8)}"


def tag_of(uid: str) -> str:
    return f"mlflow.sharedViewState.{_key(uid)}"


def saved_view(uid: str, params: list[str], metrics: list[str], ascending: bool) -> tuple[str, str]:
    """The tag and its value. The names are MLflow's."""
    columns = [*(f"metrics.`{name}`" for name in metrics), *(f"params.`{name}`" for name in params)][:MOST_COLUMNS]
    view = {"searchFilter": f"tags.`sweep.uid` = '{uid}' AND tags.`sweep.ranked` = 'True'"}
    while True:
        order = {"orderByKey": columns[0], "orderByAsc": ascending}
        text = json.dumps(view | order | {"selectedColumns": [*columns, "tags.`sweep.state`", "attributes.`Duration`"]})
        if len(text) <= LONGEST_TAG:
            return tag_of(uid), text
        columns.pop()


def page(experiment: str, uid: str) -> str:
    """What follows the server's address."""
    return f"/#/experiments/{experiment}/runs?workflowType=machine_learning&viewStateShareKey={_key(uid)}"
