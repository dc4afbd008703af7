"""Builds a sweep's own table in MLflow's UI: a saved view of the experiment, which the UI keeps in one of its tags."""

import json

from orchestrator.core.values import digest
from orchestrator.tracking.mlflow.limits import MAX_TAG_LENGTH

MAX_COLUMNS = 30


def _view_key(uid: str) -> str:
    return f"sweep-{digest(uid, 8)}"


def view_tag(uid: str) -> str:
    """Return the name of the experiment's tag that holds the view of the sweep with this uid."""
    return f"mlflow.sharedViewState.{_view_key(uid)}"


def saved_view(uid: str, params: list[str], metrics: list[str], ascending: bool) -> str:
    """Return the JSON for a view of a sweep's ranked runs, sorted by the first metric.

    The params and metrics must have their names in MLflow. The last columns are dropped until the view fits a tag.
    """
    columns = [f"metrics.`{name}`" for name in metrics] + [f"params.`{name}`" for name in params]
    columns = columns[:MAX_COLUMNS]
    while True:
        view = {
            "searchFilter": f"tags.`sweep.uid` = '{uid}' AND tags.`sweep.ranked` = 'True'",
            "orderByKey": columns[0],
            "orderByAsc": ascending,
            "selectedColumns": [*columns, "tags.`sweep.state`", "attributes.`Duration`"],
        }
        text = json.dumps(view)
        if len(text) <= MAX_TAG_LENGTH:
            return text
        columns.pop()


def page_path(experiment_id: str, uid: str) -> str:
    """Return what follows the server's address in the link to a sweep's table."""
    return f"/#/experiments/{experiment_id}/runs?workflowType=machine_learning&viewStateShareKey={_view_key(uid)}"
