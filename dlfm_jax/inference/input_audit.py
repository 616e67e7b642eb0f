"""Detecting that a log does not match the model that scores it: unknown fields, and fields with unseen values."""

import logging
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from dlfm_jax.config import DataConfig
from dlfm_jax.data import Chunk, Field, Log
from dlfm_jax.data.unknown_fields import check_unknown_fields
from dlfm_jax.data.unseen_values import check_unseen_values
from dlfm_jax.errors import escape_control_characters


class InputAudit:
    """Counts the unseen values of a log while it is scored, and then warns of any mismatch with the model.

    Args:
        fields: The fields that the log supplies.
    """

    def __init__(self, fields: Sequence[Field]) -> None:
        self._fields = fields
        self._counts = np.zeros((2, len(fields)), np.int64)
        self._largest_chunk: Chunk | None = None

    def sample_chunks(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """Keep the largest chunk of a log, which supplies the examples in a warning.

        Args:
            chunks: The log's chunks.

        Yields:
            `chunks`, unchanged.
        """
        for chunk in chunks:
            if self._largest_chunk is None or len(chunk) > len(self._largest_chunk):
                self._largest_chunk = chunk
            yield chunk

    def add_counts(self, counts: NDArray[np.int64]) -> None:
        """Add the counts of one chunk.

        Args:
            counts: The result of `EncodedChunk.count_fallbacks`.
        """
        self._counts += counts

    def get_unseen_fractions(self) -> dict[str, float]:
        """Report how often the rows so far had values that the encoder does not contain.

        Returns:
            By field name, the fraction of the field's tokens that used its fallback.
        """
        fallback_counts, token_counts = self._counts
        fractions = fallback_counts / np.maximum(token_counts, 1)
        return {field.name: fraction for field, fraction in zip(self._fields, fractions.tolist(), strict=True)}

    def log_warnings(self, log: Log, data_config: DataConfig) -> None:
        """Send the warnings to the logger `dlfm_jax`, which by default prints them on standard error.

        Args:
            log: The log, after it has been sampled and counted.
            data_config: The model's `data` section.
        """
        messages = check_unknown_fields(log, data_config)
        if self._largest_chunk is not None:
            messages += check_unseen_values(self._fields, self.get_unseen_fractions(), self._largest_chunk)
        for message in messages:
            logging.getLogger("dlfm_jax").warning("%s", escape_control_characters(message))
