"""`Predictor`: click probabilities for encoded rows, from the CPU kernel or from XLA."""

__lazy_modules__ = ["dlfm_jax.core.kernel_step", "dlfm_jax.inference.xla_predictor", "dlfm_jax.storage.packing"]

from collections.abc import Callable, Iterable, Iterator
from math import log

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dlfm_jax.config import KERNEL_KINDS
from dlfm_jax.core.kernel_step import create_predictor
from dlfm_jax.core.metrics import sigmoid
from dlfm_jax.data import EncodedChunk
from dlfm_jax.data.parallel import map_in_threads
from dlfm_jax.data.prediction_log import build_prediction_table
from dlfm_jax.inference.input_audit import InputAudit
from dlfm_jax.inference.xla_predictor import XlaPredictor
from dlfm_jax.kernels.index_tables import FieldArrays
from dlfm_jax.kernels.prediction import KernelPredictor
from dlfm_jax.storage.builders import build_algorithm
from dlfm_jax.storage.inference_model import InferenceModel
from dlfm_jax.storage.packing import build_live_state
from dlfm_jax.storage.trained_model import TrainedModel


class Predictor:
    """Computes click probabilities for encoded rows, and counts their unseen values.

    It uses the CPU kernel for every model that the kernel supports, unless the weights are on a JAX device.

    Args:
        model: The model. Its predictions are corrected for `data.negative_rate`.

    Attributes:
        row_count: The number of rows predicted so far.
        audit: The counts of their unseen values.
    """

    def __init__(self, model: TrainedModel | InferenceModel) -> None:
        self.row_count = 0
        self.audit = InputAudit(model.fields)
        self._logit_shift = log(model.config.data.negative_rate)
        self._compute_logits: Callable[[EncodedChunk], NDArray[np.float32]]
        is_on_host = isinstance(model, InferenceModel) or model.is_on_host
        self._uses_kernel = is_on_host and model.config.model.kind in KERNEL_KINDS
        if self._uses_kernel:
            kernel = _create_kernel_predictor(model)
            self._compute_logits = lambda chunk: kernel.compute_logits(chunk.get_token_rows())
        else:
            state = build_live_state(model) if isinstance(model, InferenceModel) else model.state
            self._compute_logits = XlaPredictor(build_algorithm(model.config).forward, state).compute_logits

    def predict_all[Item](
        self, items: Iterable[Item], get_chunk: Callable[[Item], EncodedChunk]
    ) -> Iterator[tuple[Item, NDArray[np.float64]]]:
        """Predict for a stream of items.

        Args:
            items: The items, such as chunks of a log.
            get_chunk: Returns the encoded rows of an item. It may be called from another thread.

        Yields:
            Each item, in order, with the click probabilities of its rows, of shape (rows,).
        """

        def predict_item(item: Item) -> tuple[Item, NDArray[np.float64], NDArray[np.int64]]:
            chunk = get_chunk(item)
            logits = self._compute_logits(chunk).astype(np.float64)
            return item, sigmoid(logits + self._logit_shift), chunk.count_fallbacks()

        # `XlaPredictor` parallelizes within a chunk, and is not thread-safe.
        results = map_in_threads(predict_item, items) if self._uses_kernel else map(predict_item, items)
        for item, probabilities, fallback_counts in results:
            self.row_count += len(probabilities)
            self.audit.add_counts(fallback_counts)
            yield item, probabilities

    def generate_log_tables(self, chunks: Iterable[EncodedChunk]) -> Iterator[pa.Table]:
        """Predict for labeled rows.

        Args:
            chunks: The encoded rows.

        Yields:
            One table per chunk, with the columns of `data.prediction_log`.
        """
        for chunk, probabilities in self.predict_all(chunks, lambda chunk: chunk):
            yield build_prediction_table(chunk, probabilities)


def _create_kernel_predictor(model: TrainedModel | InferenceModel) -> KernelPredictor:
    """Create the CPU kernel's predictor for the weights of `model`, which must be on the host."""
    if isinstance(model, InferenceModel):
        return KernelPredictor(model.structure, model.entries, list(map(FieldArrays, model.weights)), model.bias)
    return create_predictor(model.state)
