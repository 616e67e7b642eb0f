"""Accounting for every record that a training run reads."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from dlfm_jax.data.splits import Split

_COUNT_KEY_BY_SPLIT = {"train": "trained", "valid": "valid", "test": "test"}


def count_records(splits: Mapping[str, Split]) -> dict[str, Any]:
    """Count a run's records by their use. This reads no file once the splits are encoded or found in the cache.

    Args:
        splits: The run's splits, by name.

    Returns:
        The value of `records` in `summary.json`. `read` counts the records of all the logs, and is the sum of
        `trained`, `valid`, `test` and the counts in `skipped`. The keys of `skipped` are the reasons that occur:
        `empty`, `totals` and `outside_window`.
    """
    used_counts = dict.fromkeys(_COUNT_KEY_BY_SPLIT.values(), 0)
    skipped_counts: Counter[str] = Counter()
    for name, split in splits.items():
        used_counts[_COUNT_KEY_BY_SPLIT[name]] = len(split.log if split.span is None else split.span)
        if name == "train" or split.span is None:  # The other splits are parts of the training log.
            skipped_counts.update(split.log.skipped_counts)
    if spans := [split.span for split in splits.values() if split.span is not None]:
        skipped_counts["outside_window"] = len(splits["train"].log) - sum(map(len, spans))
    read_count = sum(used_counts.values()) + skipped_counts.total()
    return {"read": read_count, **used_counts, "skipped": dict(+skipped_counts)}
