"""Says which Ray jobs ran a sweep or one of its trials. An invocation is one call of `sweep run`."""

from collections.abc import Iterable

from orchestrator.core.records import Run


def job_tags(invocations: Iterable[Run]) -> dict[str, str]:
    """Return a tag with the submission id of the latest job among these, and one with all ids if there are several."""
    jobs = list(dict.fromkeys(invocation.job for invocation in invocations if invocation.job))
    tags = {}
    if jobs:
        tags["ray.job_id"] = jobs[-1]
    if len(jobs) > 1:
        tags["ray.job_ids"] = ", ".join(jobs)
    return tags
