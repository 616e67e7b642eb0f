"""`TrainedModel`: a model's config, encoder and state in memory."""

__lazy_modules__ = ["dlfm_jax.core", "dlfm_jax.core.backends", "dlfm_jax.storage.packing"]

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import log
from typing import TYPE_CHECKING, Literal, Self

import numpy as np

from dlfm_jax.config import Config, OptimizerConfig
from dlfm_jax.core import Algorithm, Hyperparameters
from dlfm_jax.core.backends import BACKENDS
from dlfm_jax.data import Field
from dlfm_jax.storage.builders import build_algorithm, build_hyperparameters
from dlfm_jax.storage.inference_model import InferenceModel
from dlfm_jax.storage.packing import build_live_state, pack_weights

if TYPE_CHECKING:  # `dataclass` evaluates its annotations, which would resolve a lazy import and load JAX.
    from dlfm_jax.core import State


@dataclass(frozen=True, eq=False, repr=False)
class TrainedModel:
    """A model, with everything that a later run needs to continue training it.

    Attributes:
        config: The resolved config that its last run started with.
        fields: The encoder: for each input column, the mapping from values to table rows. Each field has a `name`,
            and a `treatment` that describes the mapping.
        state: The layout, weights, optimizer state and evidence.
        tuned_settings: The `optimizer` keys that tuning or a rollback has changed, with their current values.
        explicit_keys: The dotted config keys that a user set. All others took their defaults.
        weight_unit: The divisor of row weights during training.
        last_decay_time: The time up to which the accumulators have decayed, in seconds since 1970, if
            `optimizer.half_life` is a duration.
        backend: The backend that holds `state` during training. It is not stored.
    """

    config: Config
    fields: tuple[Field, ...]
    state: "State"
    tuned_settings: Mapping[str, float] = field(default_factory=dict)
    explicit_keys: tuple[str, ...] = ()
    weight_unit: float = 1.0
    last_decay_time: float | None = None
    backend: Literal["xla", "numba"] = "xla"

    def __repr__(self) -> str:
        size = f"{len(self.fields)} fields, {self.entry_count:,} entries, {self.parameter_count:,} parameters"
        return f"TrainedModel({self.config.model.kind}, {size})"

    @property
    def entry_count(self) -> int:
        """The number of live entries."""
        return self.state.layout.count_entries()

    @property
    def parameter_count(self) -> int:
        """The number of live parameters, without padding, Greenhouse or optimizer state."""
        return self.state.layout.count_parameters()

    @cached_property
    def block_names(self) -> list[list[str]]:
        """The names of each block's private fields. For FM's single block, the names of all fields."""
        return self.state.layout.structure.get_block_names([field.name for field in self.fields])

    @property
    def optimizer_config(self) -> OptimizerConfig:
        """The current optimizer settings: `config.optimizer`, updated with `tuned_settings`."""
        return self.config.optimizer.model_copy(update=self.tuned_settings)

    @property
    def algorithm(self) -> Algorithm:
        """The static argument of the training step: the forward function, the optimizer and the backend."""
        return replace(build_algorithm(self.config), backend=self.backend)

    @cached_property
    def hyperparameters(self) -> Hyperparameters:
        """The traced argument of the training step, for the current optimizer settings and entry count."""
        config = self.config.model_copy(update={"optimizer": self.optimizer_config})
        initial_entry_count = sum(self.state.layout.structure.lengths)
        entry_fraction = self.entry_count / max(initial_entry_count, 1)
        return build_hyperparameters(config, tuple(field.size for field in self.fields), entry_fraction)

    @property
    def logit_shift(self) -> float:
        """The term ln r that corrects a logit for down-sampling.

        Keeping a fraction r = `data.negative_rate` of the non-clicks multiplies the odds of a click by 1 / r.
        """
        return log(self.config.data.negative_rate)

    @property
    def is_on_host(self) -> bool:
        """Whether the table weights are NumPy arrays rather than JAX arrays."""
        return all(isinstance(table.weights, np.ndarray) for table in self.state.tables.values())

    @property
    def is_trainable(self) -> bool:
        """Whether training can continue. False for a model that has only its live weights, such as an export."""
        return all(table.row_versions is not None for table in self.state.tables.values())

    def to_inference_model(self) -> InferenceModel:
        """Copy the data that prediction needs.

        Returns:
            The model without optimizer state, evidence or stale weights.
        """
        structure = self.state.layout.used
        arrays = pack_weights(self.state)
        return InferenceModel.from_arrays(self.config, self.fields, self.tuned_settings, structure, arrays)

    @classmethod
    def from_inference_model(cls, model: InferenceModel) -> Self:
        """Build a model that can predict but not train.

        Args:
            model: The source of the config, encoder and weights.

        Returns:
            A model with only the live weights of `model`, on the host.
        """
        return cls(model.config, model.fields, build_live_state(model), model.tuned_settings)

    def with_state(self, state: "State") -> Self:
        """Replace the state.

        Args:
            state: A state for the same fields.

        Returns:
            A new model that has `state` and shares every other attribute with this one.
        """
        return replace(self, state=state)

    def with_setting(self, key: str, value: float) -> Self:
        """Change one optimizer setting.

        Args:
            key: A key of the `optimizer` section, such as `learning_rate`.
            value: Its new value.

        Returns:
            A new model with the setting in `tuned_settings`. It shares `state` with this one.
        """
        return replace(self, tuned_settings={**self.tuned_settings, key: value})

    def copy(self) -> Self:
        """Copy the state, for a function that donates or overwrites its buffers.

        Returns:
            A new model whose state shares no mutable buffer with this one.
        """
        return self.with_state(BACKENDS[self.backend].clone_state(self.state))
