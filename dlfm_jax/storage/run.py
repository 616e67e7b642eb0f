"""`Run`, the result of training."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dlfm_jax.data.spool import Spool
from dlfm_jax.errors import DlfmError
from dlfm_jax.storage.keys import PCTR_COLUMN
from dlfm_jax.storage.trained_model import TrainedModel


@dataclass(frozen=True, eq=False)
class Run:
    """The result of training.

    Attributes:
        model: The model of the best epoch, or of the last epoch if there are no validation rows.
        summary: The metrics, model size and warnings, as in `summary.json`.
        history: One record per cycle with its metrics, moves and block lengths, as in `history.jsonl`.
        predictions: The temporary storage behind `progressive`.
    """

    model: TrainedModel
    summary: dict[str, Any]
    history: list[dict[str, Any]] = field(repr=False)
    predictions: Spool = field(repr=False)

    @cached_property
    def progressive(self) -> NDArray[np.float64]:
        """Each training row's click probability, predicted before training on it: shape (rows,), in file order.

        Raises:
            DlfmError: If the run was loaded from its directory, and `train.keep_predictions` was not set.
        """
        if not len(self.predictions):
            raise DlfmError("This run had finished before, and kept no predictions. Set train.keep_predictions.")
        return self.predictions.read_all()[PCTR_COLUMN].to_numpy().copy()
