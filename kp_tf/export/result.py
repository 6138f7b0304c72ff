"""The result of an export, and its latency measurement."""

import statistics
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple


class ExportResult(NamedTuple):
    """An export's size, latency and error scores by name, and its weights' terms of use."""

    scores: dict[str, Any]
    terms: list[str]


def measure_latency_ms(call: Callable[[], object], runs: int) -> float:
    """Returns the median latency of `call` over `runs` calls, in milliseconds."""
    return 1000 * statistics.median(timeit.repeat(call, number=1, repeat=runs))
