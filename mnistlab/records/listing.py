"""Filtering and sorting the runs."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from mnistlab.errors import unknown
from mnistlab.records.folder import STATUSES, Summary, all_runs

ORDERS = {
    "created": "created",
    "accuracy": "test_accuracy",
    "name": "name",
    "model": "model",
    "dataset": "dataset",
}
FIELDS = {field.name for field in fields(Summary)} - {"seal", "source_roots"}


def list_runs(
    *,
    tags: Mapping[str, str] | None = None,
    sort: str = "created",
    limit: int | None = None,
    **wanted: str | None,
) -> list[dict[str, Any]]:
    """`wanted` holds fields such as model, dataset or status. Newest or most accurate comes first."""
    if sort not in ORDERS:
        raise unknown("order", sort, ORDERS)
    for key in wanted.keys() - FIELDS:
        raise unknown("field", key, FIELDS)
    if (status := wanted.get("status")) and status not in STATUSES:
        raise unknown("status", status, STATUSES)
    rows = [
        {"run_id": summary.id, "run_dir": str(folder.path)}
        | {key: value for key, value in vars(summary).items() if key in FIELDS and key != "id"}
        for folder, summary in all_runs()
        if all(value in (None, getattr(summary, key)) for key, value in wanted.items())
        and (tags or {}).items() <= summary.tags.items()
    ]
    key = ORDERS[sort]
    known = sorted(
        (row for row in rows if row[key] is not None),
        key=lambda row: row[key],
        reverse=sort in ("created", "accuracy"),
    )
    return [*known, *(row for row in rows if row[key] is None)][:limit]
