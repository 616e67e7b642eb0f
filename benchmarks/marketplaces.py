"""Simulator marketplaces with any number of fields."""

import numpy as np

from dlfm_jax.data import Attribute, Effect, Marketplace


def create_random_marketplace(field_count: int, click_rate: float) -> Marketplace:
    """Create a marketplace whose random structure depends only on `field_count`.

    Args:
        field_count: The number of fields. One fifth of them are ad fields.
        click_rate: The mean click probability.

    Returns:
        A marketplace with 3 to 5,000 values and a main effect for each field, and `field_count` interactions.
    """
    rng = np.random.default_rng([1, field_count])
    attributes = [
        Attribute(f"f{index}", int(np.exp(rng.uniform(1.1, 8.5))), rng.uniform(0.7, 1.2))
        for index in range(field_count)
    ]
    names = [attribute.name for attribute in attributes]
    scale = field_count**-0.5
    main_effects = [Effect((name,), 1, rng.uniform(0, 1.3) * scale) for name in names]
    interactions = [
        Effect(tuple(rng.choice(names, 2, replace=False)), int(rng.integers(1, 6)), rng.uniform(0.2, 1.2) * scale)
        for _ in names
    ]
    ad_field_count = max(1, field_count // 5)
    user_attributes = tuple(attributes[ad_field_count:])
    ad_attributes = tuple(attributes[:ad_field_count])
    return Marketplace(user_attributes, ad_attributes, (*main_effects, *interactions), click_rate)


def get_field_settings(marketplace: Marketplace) -> dict[str, list[str]]:
    """Get the config settings that select the fields of a marketplace.

    Args:
        marketplace: The marketplace.

    Returns:
        The values of `data.ad` and `data.user`.
    """
    return {
        "data.ad": [attribute.name for attribute in marketplace.ad],
        "data.user": [attribute.name for attribute in marketplace.user],
    }
