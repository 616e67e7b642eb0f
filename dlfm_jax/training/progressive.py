"""Progressive validation: the predictions that a model makes for each row before it trains on that row."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa

from dlfm_jax.core.metrics import MetricSums
from dlfm_jax.data import EncodedDataset, Spool, prediction_log
from dlfm_jax.data.splits import Shuffle
from dlfm_jax.data.spool import sort_spool
from dlfm_jax.storage.keys import PCTR_COLUMN

_RECORD_INDEX_COLUMN = "record"


@dataclass
class ProgressiveMetrics:
    """The progressive predictions of a run, their running sums, and the run's warnings.

    Rows that are trained again after a rollback overwrite their earlier predictions.

    Attributes:
        predictions: The prediction log of the first epoch.
        frozen_row_count: The number of leading rows whose logged predictions are never overwritten. The model's
            initialization used their labels, so its own predictions for them would be optimistic.
        cumulative_sums: The sums over the first N rows of the current epoch, for each N at which a stack ended.
        warnings: The text of each warning so far.
    """

    predictions: Spool
    frozen_row_count: int = 0
    cumulative_sums: dict[int, MetricSums] = field(default_factory=lambda: {0: MetricSums()})
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def for_new_model(cls, predictions: Spool, dataset: EncodedDataset) -> Self:
        """Create the metrics of a model whose bias was initialized from the first rows of `dataset`.

        Args:
            predictions: The prediction log, which is truncated.
            dataset: The training rows.

        Returns:
            Metrics in which those rows are frozen, each predicted by the click rate of the rows before it.
        """
        initial_rows = dataset.read_initial_rows()
        predictions.truncate_rows(0)
        predictions.append(prediction_log.build_prediction_table(initial_rows, dataset.compute_initial_predictions()))
        return cls(predictions, len(predictions))

    def add_predictions(self, epoch: int, start_row: int, table: pa.Table) -> MetricSums:
        """Add the predictions for consecutive rows.

        Args:
            epoch: The current epoch. Only the predictions of epoch 1 are logged.
            start_row: The index of the first row, which is 0 or the end of an earlier table.
            table: The predictions, with the columns of a prediction log.

        Returns:
            The sums over the epoch up to the end of `table`.
        """
        stop_row = start_row + len(table)
        tables = [table]
        if epoch == 1:
            unfrozen_table = table.slice(np.clip(self.frozen_row_count - start_row, 0, len(table)))
            tables = [*self.predictions.read_tables(start_row, min(stop_row, self.frozen_row_count)), unfrozen_table]
            self.predictions.truncate_rows(max(start_row, self.frozen_row_count))
            if len(unfrozen_table):
                self.predictions.append(unfrozen_table)
        sums = MetricSums.from_predictions(prediction_log.read_scored_rows(pa.concat_tables(tables)))
        self.cumulative_sums[stop_row] = self.cumulative_sums[start_row].add_sums(sums)
        return self.cumulative_sums[stop_row]

    def compute_sums(self, row_range: slice) -> MetricSums:
        """Sum the metrics over part of the current epoch.

        Args:
            row_range: The rows of one or more whole cycles.

        Returns:
            The weighted sums over those rows.
        """
        return self.cumulative_sums[row_range.stop].subtract_sums(self.cumulative_sums[row_range.start])

    def summarize_cycle(self, epoch: int, cycle: slice) -> dict[str, float | None]:
        """Compute the metrics of a cycle's history record.

        Args:
            epoch: The current epoch.
            cycle: The rows of the cycle.

        Returns:
            `logloss`, `weight` and `clicks`. In epoch 1, also `sauc` if the rows have sections.
        """
        sums = self.compute_sums(cycle)
        record = {"logloss": sums.compute_logloss(), "weight": sums.weight, "clicks": sums.clicks}
        if epoch == 1 and self._has_sections:
            cycle_predictions = Spool.from_tables(self.predictions.read_tables(cycle.start, cycle.stop))
            record["sauc"] = prediction_log.compute_stratified_auc(cycle_predictions)
        return record

    @cached_property
    def _has_sections(self) -> bool:
        """Whether the prediction log, which must not be empty, has a column of sections."""
        return prediction_log.SECTIONS_COLUMN in next(self.predictions.read_tables()).column_names

    def sort_into_file_order(self, shuffle: Shuffle | None, first_position: int) -> Spool:
        """Return the logged probabilities in the order of the input file.

        Args:
            shuffle: The permutation that determined the training order, if any.
            first_position: The position of the first training row in that order.

        Returns:
            Tables with the column `pctr`.
        """
        tables = (
            pa.table({PCTR_COLUMN: table[prediction_log.PROBABILITIES_COLUMN]})
            for table in self.predictions.read_tables()
        )
        if shuffle is None:
            return Spool.from_tables(tables)
        indexed_tables = Spool.from_tables(_append_record_indices(tables, shuffle, first_position))
        return Spool.from_tables(sort_spool(indexed_tables, _RECORD_INDEX_COLUMN))


def _append_record_indices(tables: Iterator[pa.Table], shuffle: Shuffle, position: int) -> Iterator[pa.Table]:
    """Yield `tables`, which start at `position` of `shuffle`, with each row's index in the input file."""
    for table in tables:
        record_indices = shuffle.compute_record_indices(np.arange(position, position + len(table)))
        yield table.append_column(_RECORD_INDEX_COLUMN, pa.array(record_indices))
        position += len(table)
