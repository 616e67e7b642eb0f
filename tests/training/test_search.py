import pytest

import dlfm_jax as dlfm

from small import get_block_lengths

pytestmark = pytest.mark.slow
NOISE_FIELDS = {"browser", "referrer"}


@pytest.mark.parametrize("kind", ["offset", "ffm"])
def test_search_grows_strongest_block_empties_noise_blocks_and_beats_uniform_model(kind):
    log = dlfm.simulate(600_000, seed=1)
    config = {
        "model.kind": kind,
        "data.ad": ["ad", "campaign", "advertiser"],
        "data.ignore": ["timestamp", "bid"],
        "data.split": [0.9, 0, 0.1],
    }
    uniform_run = dlfm.train(config | {"search.strategy": "none"}, log)
    search_run = dlfm.train(config | {"search.budget": 0.3}, log)
    lengths = get_block_lengths(search_run.model)
    noise_lengths = [length for fields, length in lengths.items() if fields & NOISE_FIELDS]
    assert lengths[frozenset({"section", "interest"})] == max(lengths.values()) >= 10
    assert noise_lengths.count(0) >= 0.75 * len(noise_lengths)
    assert search_run.summary["test"]["logloss"] < 0.99 * uniform_run.summary["test"]["logloss"]
