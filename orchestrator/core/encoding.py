"""Turns ledger records into lines of JSON and back. A line holds the record's `kind`, and then its fields."""

import json
import math
from typing import Any

from orchestrator.core import records
from orchestrator.core.records import Metrics, Record, Seal

KINDS: dict[str, Any] = {
    "seal": Seal,
    "run": records.Run,
    "end": records.RunEnd,
    "pin": records.Pin,
    "trial": records.Definition,
    "start": records.Start,
    "report": records.Report,
    "log": records.Log,
    "logs": records.LogBatch,
    "artifact": records.Artifact,
    "checkpoint": records.Checkpoint,
    "drop": records.Drop,
    "state": records.StateChange,
    "verdict": records.Verdict,
    "note": records.Note,
    "imported": records.Imported,
    "warning": records.Warned,
    "refresh": records.Refresh,
    "attribution": records.Attribution,
    "retraction": records.Retraction,
    "params": records.Params,
    "micro batch": records.MicroBatch,
    "measured": records.Measured,
    "set aside": records.SetAside,
    "used": records.Used,
    "restamped": records.Restamped,
    "accepted": records.Accepted,
    "series": records.SeriesRead,
    "unsaved": records.Unsaved,
    "final weights": records.FinalWeights,
    "scored at last": records.ScoredAtLast,
    "evaluated": records.Evaluated,
    "evaluation set aside": records.EvaluationSetAside,
}
# The format knows these fields by other names than the code does.
STORED_NAMES = {"reader_state": "bookmark", "archived_sweep": "aside", "archived_sweeps": "asides"}
_FIELD_NAMES = {stored: name for name, stored in STORED_NAMES.items()}

_KIND_OF = {record_class: kind for kind, record_class in KINDS.items()} | {records.Abandoned: "state"}
# An Abandoned record is stored as a "state" line with only these fields.
_ABANDONED_FIELDS = ("id", "state", "reason", "time", "seconds")
_LEFT_OUT_IF_EMPTY: dict[type, tuple[str, ...]] = {
    records.Run: ("warnings", "owner", "earlier_ids", "comparison", "evaluations", "steering", "rungs"),
    records.RunEnd: ("limit", "stops"),
    records.Start: ("revision", "origin"),
    records.Report: ("unsaved",),
    records.Warned: ("topic",),
    records.Checkpoint: ("logged", "bookmark", "files", "size", "fork"),
    records.StateChange: records.StateChange.__match_args__,
}

to_json = json.JSONEncoder(separators=(",", ":")).encode


def encode(record: Record | Seal) -> bytes:
    """Return the record's line, with its line break."""
    record_class = type(record)
    data: dict[str, Any] = {"kind": _KIND_OF[record_class]} | stored_fields(record)
    for name in _LEFT_OUT_IF_EMPTY.get(record_class, ()):
        if not data[name]:
            del data[name]
    if "metrics" in data:
        data["metrics"] = encode_metrics(data["metrics"])
    elif isinstance(record, records.LogBatch):
        data["logs"] = [(step, encode_metrics(metrics), time) for step, metrics, time in record.logs]
    return to_json(data).encode() + b"\n"


def decode(line: bytes) -> Record | Seal:
    """Return the record that a line holds. Raises ValueError for a line that is no record."""
    data = json.loads(line)
    try:
        if "metrics" in data:
            data["metrics"] = decode_metrics(data["metrics"])
        elif data["kind"] == "logs":
            data["logs"] = [(step, decode_metrics(metrics), time) for step, metrics, time in data["logs"]]
        record_class = KINDS[data.pop("kind")]
        return record_class(**with_field_names(data))
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(error) from None


def stored_fields(record: Record | Seal) -> dict[str, Any]:
    """Return the fields of a record that are stored, in order and under their stored names.

    A dataclass's `__match_args__` lists the fields that its constructor takes, so derived fields are left out.
    """
    names = _ABANDONED_FIELDS if type(record) is records.Abandoned else record.__match_args__
    return {STORED_NAMES.get(name, name): getattr(record, name) for name in names}


def with_field_names(data: dict[str, Any]) -> dict[str, Any]:
    """Return stored values under the names that the code has for them."""
    if _FIELD_NAMES.keys().isdisjoint(data):
        return data
    return {_FIELD_NAMES.get(name, name): value for name, value in data.items()}


def encode_metrics(metrics: Metrics) -> dict[str, float] | dict[str, float | str]:
    """Return the metrics with NaN and infinity as text, since JSON has no numbers for them."""
    if all(map(math.isfinite, metrics.values())):
        return metrics
    return {name: value if math.isfinite(value) else str(value) for name, value in metrics.items()}


def decode_metrics(metrics: dict[str, float | str]) -> Metrics:
    """Return stored metrics as floats, including those that were written as text."""
    return {name: float(value) for name, value in metrics.items()}
