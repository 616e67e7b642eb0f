"""A simulated ad marketplace whose true click probabilities are known."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dlfm_jax.core.metrics import sigmoid
from dlfm_jax.errors import DlfmError

TRUE_PROBABILITY_COLUMN = "true_pctr"
"""The column of true click probabilities. Training uses it as a field only if the config names it."""

_START_TIMESTAMP = 1_704_067_200  # 2024-01-01, 00:00 UTC
_CALIBRATION_ROW_COUNT = 50_000


@dataclass(frozen=True)
class Attribute:
    """A categorical field of the simulated log.

    Attributes:
        name: The column's name. A field named `hour` is the hour of the timestamp, modulo `size`.
        size: The number of values.
        skew: The exponent of the Zipf distribution of the values.
        child: An earlier field that determines this one, as an ad determines its campaign.
    """

    name: str
    size: int
    skew: float = 1.0
    child: str | None = None


@dataclass(frozen=True)
class Effect:
    """One term of the true logit: strength / √rank · Σ_r Π_f u_f[x_f, r].

    Here f runs over `fields`, r over `rank` components, x_f is the row's value of f, and each u_f is standard normal.

    Attributes:
        fields: The names of the fields that interact. With one field, this is a main effect.
        rank: The number of components.
        strength: The term's standard deviation.
    """

    fields: tuple[str, ...]
    rank: int
    strength: float


@dataclass(frozen=True)
class Marketplace:
    """The specification of a simulation. A field is uninformative unless it is in an effect or determines one that is.

    Attributes:
        user: The user and context fields.
        ad: The ad fields. The first one determines the bid.
        effects: The terms that are added to a bias to give the true logit.
        click_rate: The mean click probability before any drift. It sets the bias.
        drift: How far the effects change. At 0 they are stationary; at 1, the last rows' effects are independent of
            the first rows'.
        days: The duration of the log.
        ad_lifetime: The days after which a new ad of the same campaign replaces each ad, or None for no replacement.

    Raises:
        DlfmError: A value is out of range, `ad` is empty, or an effect names an unknown field.
    """

    user: tuple[Attribute, ...] = (
        Attribute("section", 60, 0.7),
        Attribute("interest", 80, 0.7),
        Attribute("geo", 300),
        Attribute("age", 8, 0.3),
        Attribute("gender", 3, 0.5),
        Attribute("hour", 24),
        Attribute("browser", 12),
        Attribute("referrer", 500),
    )
    ad: tuple[Attribute, ...] = (
        Attribute("ad", 600),
        Attribute("campaign", 150, child="ad"),
        Attribute("advertiser", 40, child="campaign"),
    )
    effects: tuple[Effect, ...] = (
        Effect(("section",), 1, 0.4),
        Effect(("geo",), 1, 0.2),
        Effect(("hour",), 1, 0.15),
        Effect(("ad",), 1, 0.3),
        Effect(("advertiser",), 1, 0.3),
        Effect(("section", "interest"), 14, 1.1),
        Effect(("interest", "advertiser"), 8, 0.6),
        Effect(("age", "campaign"), 2, 0.3),
        Effect(("geo", "section"), 1, 0.3),
        Effect(("age", "gender", "advertiser"), 2, 0.3),
    )
    click_rate: float = 0.15
    drift: float = 0.0
    days: int = 14
    ad_lifetime: float | None = None

    def __post_init__(self) -> None:
        if not 0 < self.click_rate < 1:
            raise DlfmError(f"click_rate is {self.click_rate}; expected a click rate between 0 and 1.")
        if self.days < 1:
            raise DlfmError(f"days is {self.days}; expected at least 1.")
        if not 0 <= self.drift < np.inf:
            raise DlfmError(f"drift is {self.drift}; expected a finite number of at least 0.")
        if not self.ad:
            raise DlfmError("ad is empty; expected at least one ad field.")
        if self.ad_lifetime is not None and not 1 <= self.ad_lifetime < np.inf:
            raise DlfmError(f"ad_lifetime is {self.ad_lifetime}; expected a finite lifetime of at least 1 day.")
        field_names = [field.name for field in self.user + self.ad]
        unknown_names = [name for effect in self.effects for name in effect.fields if name not in field_names]
        if unknown_names:
            raise DlfmError(f"effects names the field '{unknown_names[0]}'; expected one of {', '.join(field_names)}.")


class Simulator:
    """A marketplace with its random factors, bids and bias.

    Args:
        marketplace: The specification.
        seed: The seed of the true model and of the traffic.

    Attributes:
        marketplace: The specification.
        fields: The user fields and then the ad fields, by name.
    """

    def __init__(self, marketplace: Marketplace, seed: int) -> None:
        model_rng, calibration_rng, self._traffic_rng = np.random.default_rng(seed).spawn(3)
        self.marketplace = marketplace
        self.fields = {field.name: field for field in marketplace.user + marketplace.ad}
        self._value_by_child = {
            name: model_rng.permutation(self.fields[field.child].size) % field.size
            for name, field in self.fields.items()
            if field.child
        }
        ad_field = marketplace.ad[0]
        sizes = {name: field.size for name, field in self.fields.items()}
        if marketplace.ad_lifetime is not None:
            generation_count = 2 + int(marketplace.days / marketplace.ad_lifetime)
            sizes[ad_field.name] *= generation_count
        # For each effect and each of its fields, two independent draws, between which the effect drifts.
        self._factors = [
            [model_rng.standard_normal((2, sizes[name], effect.rank), np.float32) for name in effect.fields]
            for effect in marketplace.effects
        ]
        self._bids = np.round(model_rng.lognormal(-0.7, 0.5, sizes[ad_field.name]), 2).clip(0.01)
        self._initial_ad_ages = model_rng.random(ad_field.size)  # In lifetimes.
        calibration_values = self._sample_values(np.arange(_CALIBRATION_ROW_COUNT), calibration_rng)
        calibration_logits = self._sum_effects(calibration_values, np.zeros(_CALIBRATION_ROW_COUNT))
        self._bias = _solve_bias(calibration_logits, marketplace.click_rate)

    def compute_probabilities(self, values: Mapping[str, NDArray], elapsed_fractions: NDArray) -> NDArray[np.float64]:
        """Compute the true click probabilities of any rows.

        Args:
            values: Each field's integer values, with shape (rows,).
            elapsed_fractions: Each row's time as a fraction of the log's duration, with shape (rows,).

        Returns:
            The probabilities, with shape (rows,).
        """
        drift_angles = elapsed_fractions * self.marketplace.drift * np.pi / 2
        return sigmoid(self._bias + self._sum_effects(values, drift_angles))

    def generate_log(self, row_count: int) -> pa.Table:
        """Sample a log. Repeated calls with the same `row_count` return the same log.

        Args:
            row_count: The number of rows.

        Returns:
            The table that `simulate` describes.
        """
        marketplace = self.marketplace
        ad_field = marketplace.ad[0]
        rng = deepcopy(self._traffic_rng)
        elapsed_fractions = np.arange(row_count) / max(row_count, 1)
        hours = (elapsed_fractions * marketplace.days * 24).astype(np.int64)
        values = self._sample_values(hours, rng)
        if marketplace.ad_lifetime is not None:
            generations = hours / 24 / marketplace.ad_lifetime + self._initial_ad_ages[values[ad_field.name]]
            values[ad_field.name] = values[ad_field.name] + ad_field.size * generations.astype(np.int64)
        probabilities = self.compute_probabilities(values, elapsed_fractions)
        labels = (rng.random(row_count) < probabilities).astype(np.int8)
        return pa.table(
            {
                "label": labels,
                "timestamp": _START_TIMESTAMP + 3600 * hours,
                **values,
                "bid": self._bids[values[ad_field.name]],
                TRUE_PROBABILITY_COLUMN: probabilities,
            }
        )

    def _sample_values(self, hours: NDArray, rng: np.random.Generator) -> dict[str, NDArray]:
        """Sample each field's values from `rng`, for one row at each of `hours`."""
        values: dict[str, NDArray] = {}
        for name, field in self.fields.items():
            if field.child:
                values[name] = self._value_by_child[name][values[field.child]]
            elif name == "hour":
                values[name] = hours % field.size
            else:
                zipf_weights = np.arange(1.0, field.size + 1) ** -field.skew
                values[name] = rng.choice(field.size, len(hours), p=zipf_weights / zipf_weights.sum())
        return values

    def _sum_effects(self, values: Mapping[str, NDArray], drift_angles: NDArray) -> NDArray:
        """Return the logits of the rows `values`, without the bias.

        At θ in `drift_angles`, an effect is cos θ · (first draw) + sin θ · (second draw), which keeps its strength.
        """
        row_count = len(drift_angles)
        logits = np.zeros(row_count)
        draw_weights = (np.cos(drift_angles), np.sin(drift_angles)) if drift_angles.any() else (np.ones(row_count),)
        for effect, field_factors in zip(self.marketplace.effects, self._factors, strict=True):
            for draw_index, draw_weight in enumerate(draw_weights):
                product = np.ones((row_count, effect.rank), np.float32)
                for name, factors in zip(effect.fields, field_factors, strict=True):
                    product *= factors[draw_index][values[name]]
                logits += draw_weight * product.sum(axis=1) * effect.strength / effect.rank**0.5
        return logits


def simulate(rows: int, seed: int = 0, marketplace: Marketplace | None = None) -> pa.Table:
    """Generate a click log whose true click probabilities are known.

    Args:
        rows: The number of rows.
        seed: The seed of the true model and of the traffic. The true model does not depend on `rows`.
        marketplace: The fields, effects, click rate and drift. None means `Marketplace()`.

    Returns:
        An Arrow table in time order. Its columns are `label`, `timestamp` (whole hours, in seconds since 1970), the
        fields, `bid` and `true_pctr`.
    """
    return Simulator(marketplace or Marketplace(), seed).generate_log(rows)


def _solve_bias(logits: NDArray, click_rate: float) -> float:
    """Find by bisection the bias that gives `logits` a mean probability of `click_rate`."""
    low = -40.0
    high = 40.0
    while high - low > 1e-4:
        middle = (low + high) / 2
        if sigmoid(logits + middle).mean() < click_rate:
            low = middle
        else:
            high = middle
    return low
