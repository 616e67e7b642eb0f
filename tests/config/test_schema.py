import subprocess
import sys

import pytest

from dlfm_jax.config import (
    CONFIG_KEYS,
    INPUT_PATH_KEYS,
    MACHINE_LOCAL_KEYS,
    PATH_KEYS,
    TRACED_KEYS,
    flatten_config,
    get_section_keys,
    is_hardware_key,
    load_config,
    resolve_defaults,
    resolve_model_kind,
)
from dlfm_jax.config.schema import KEY_DEFINITIONS


def test_path_and_machine_local_tags_select_expected_keys():
    assert sorted(INPUT_PATH_KEYS) == ["data.test", "data.train", "data.valid", "train.init_from"]
    assert get_section_keys(PATH_KEYS, "data") == {"train", "valid", "test", "cache"}
    assert sorted(MACHINE_LOCAL_KEYS - PATH_KEYS) == ["data.cache_size", "train.checkpoint_rows"]
    assert PATH_KEYS < MACHINE_LOCAL_KEYS


def test_traced_tag_selects_expected_keys():
    expected_keys = {
        "data": set(),
        "model": {"init_bias", "init_mean", "init_spread", "init_noise", "ad_init_scale"},
        "optimizer": get_section_keys(CONFIG_KEYS, "optimizer") - {"name"},
        "search": {"budget", "max_parameters", "ramp_rows", "moves", "step_exponent", "significance", "decay"},
        "train": {"seed", "patience"},
        "devices": set(),
    }
    assert {section: get_section_keys(TRACED_KEYS, section) for section in expected_keys} == expected_keys


def test_stored_config_omits_exactly_the_hardware_keys():
    hardware_keys = set(filter(is_hardware_key, CONFIG_KEYS))
    assert hardware_keys == {key for key in CONFIG_KEYS if key.startswith("devices.")} | {"train.backend"}
    stored_keys = {f"{name}.{key}" for name, section in load_config().dump_stored().items() for key in section}
    assert stored_keys == set(CONFIG_KEYS) - hardware_keys


@pytest.mark.parametrize(
    ("kind", "key"),
    [
        ("fmfm", "model.variance"),
        ("ffm", "model.init_mean"),
        ("offset", "model.ad_init_scale"),
        ("ffm", "search.past_winners"),
    ],
)
def test_documented_default_equals_resolved_default(kind, key):
    config = load_config({"data.user": "age", "data.ad": "ad", "model.kind": kind, "search.strategy": "population"})
    config = resolve_defaults(
        resolve_model_kind(config), entry_count=4, row_count=1000, click_rate=0.1, has_validation=False
    )
    assert flatten_config(config)[key] == float(KEY_DEFINITIONS[key].json_schema_extra["resolved_default"])


def test_loading_config_does_not_import_array_libraries():
    program = "import sys, dlfm_jax; dlfm_jax.load_config(); print({'jax', 'numpy', 'pyarrow'} & set(sys.modules))"
    result = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True)
    assert result.stdout.strip() == "set()"
