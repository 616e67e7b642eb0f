"""The defaults on simulated logs that they were not tuned on, with 3 to 40 fields and click rates of 0.2% and 60%.

python benchmarks/robustness.py
"""

from itertools import product
from typing import Any

import pyarrow as pa

import dlfm_jax as dlfm

from marketplaces import create_random_marketplace, get_field_settings
from tables import print_table

ROW_COUNT = 300_000
FIELD_COUNTS = (3, 12, 40)
CLICK_RATES = (0.002, 0.6)


def measure_test_entropy(settings: dict[str, Any], log: pa.Table) -> tuple[float, dict[str, float]]:
    """Train `settings` on the first 80% of `log`. Return the normalised entropy of the rest, and selected settings."""
    run = dlfm.train(settings | {"data.split": [0.8, 0, 0.2]}, log)
    return run.summary["test"]["normalized_entropy"], run.summary.get("selection", {}).get("settings", {})


def main() -> None:
    """Compare the default uniform model with half and twice its learning rate, and with search."""
    rows = []
    for field_count, click_rate, kind in product(FIELD_COUNTS, CLICK_RATES, ("offset", "ffm")):
        marketplace = create_random_marketplace(field_count, click_rate)
        log = dlfm.simulate(ROW_COUNT, 0, marketplace)
        settings = {**get_field_settings(marketplace), "model.kind": kind}
        uniform_settings = settings | {"search.strategy": "none"}
        default_entropy, selected = measure_test_entropy(uniform_settings, log)
        learning_rate = selected["optimizer.learning_rate"]
        variants = [
            uniform_settings | selected | {"optimizer.learning_rate": learning_rate * scale} for scale in (0.5, 2)
        ]
        variants.append(settings | {"search.budget": 0.5})
        entropies = [default_entropy, *(measure_test_entropy(variant, log)[0] for variant in variants)]
        rows.append([f"{field_count}, {click_rate:.1%}, {kind.upper()}", *(f"{entropy:.4f}" for entropy in entropies)])
    header = ["Fields, clicks, model", "Uniform", "Half the learning rate", "Twice the learning rate", "Budget 0.5"]
    print_table("Normalised entropy", header, rows)


if __name__ == "__main__":
    main()
