"""Turns the native module's JSON into dictionaries."""

import json
from typing import Any

Metrics = dict[str, Any]


def _durations_in_seconds(fields: Metrics) -> Any:
    return fields["secs"] + fields["nanos"] / 1e9 if fields.keys() == {"secs", "nanos"} else fields


def parse(text: str) -> Metrics:
    metrics: Metrics = json.loads(text, object_hook=_durations_in_seconds)
    return metrics
