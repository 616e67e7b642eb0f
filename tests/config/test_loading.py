import re
from pathlib import Path

import pytest

from dlfm_jax import DlfmError, load_config
from dlfm_jax.config import dump_config, flatten_config

REPOSITORY_ROOT = Path(__file__).parents[2]


def test_overrides_take_precedence_over_file(tmp_path):
    (tmp_path / "config.yaml").write_text("\ufeffdata:\n  train: a.csv\n  ad: [x]\nmodel:\n  k: 8\nsearch:\n", "utf-8")
    config = load_config(
        tmp_path / "config.yaml", ["data.ad=[movie,genres]", "optimizer.l2=1e-4", "model.k=null", "train.shuffle=true"]
    )
    assert (config.data.train, config.data.ad) == (["a.csv"], ["movie", "genres"])
    assert (config.optimizer.l2, config.model.k, config.train.shuffle) == (1e-4, 4, True)


def test_column_names_are_not_converted_by_yaml(tmp_path):
    config = load_config(None, ["data.ad=[no,007,1.50,2024-01-01]", "data.label=on", "data.train=a=b.csv"])
    assert (config.data.ad, config.data.label) == (["no", "007", "1.50", "2024-01-01"], "on")
    (tmp_path / "config.yaml").write_text(dump_config(config))
    assert load_config(tmp_path / "config.yaml") == config


def test_label_threshold_conflicts_with_impressions():
    with pytest.raises(DlfmError, match="label is a click count"):
        load_config({"data.label_threshold": 4, "data.impressions": "views"})


def test_nested_and_dotted_dictionaries_are_equivalent():
    assert load_config({"search": {"budget": 0.5}}) == load_config({"search.budget": 0.5}) != load_config()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("search.budgt=0.5", "Unknown config key 'search.budgt'. Did you mean 'search.budget'"),
        ("train.learning_rate=1", "Did you mean 'optimizer.learning_rate'"),
        ("search.budget=0", "search.budget: Input should be greater than 0"),
        ("optimizer.l2=nan", "optimizer.l2: Input should be a finite number"),
        ("model.kind=deep", "model.kind: 'deep' is none of offset, ffm, fm, lr"),
        ("data.split=[0.8,0.1,0.2]", "must sum to 1"),
        ("data.ad=[a", "The value of data.ad is not valid YAML"),
        ("search.cycle=3 hours", "search.cycle: '3 hours' is not a length of time"),
        ("search.cycle=0", "search.cycle: it must be at least 1 row"),
        ("data.forget_after=30", "data.forget_after: '30' is not a length of time"),
        ("data.edges={x: [2, 1]}", "data.edges: [2.0, 1.0] must be in ascending order"),
        ("search.tune={l2: [1, 0.1]}", "must be in ascending order"),
        ("data.hash_bits=33", "less than or equal to 32"),
        ("data.negative_rate=0", "data.negative_rate: Input should be greater"),
        ("budget", "Write key=value"),
        ("data.columns=[a,b,a]", "data.columns: the name 'a' is given twice"),
        ("data.columns=a,,b", "data.columns: every column needs a name"),
        ("data.separator=''", "data.separator: it must have at least one character"),
        ('data.separator="', "contains a double quote or a line break"),
        ("train.shuffle=maybe", "train.shuffle: 'maybe' is none of true, false, auto"),
    ],
)
def test_invalid_override_raises_error_with_cause(override, message):
    with pytest.raises(DlfmError, match=re.escape(message)):
        load_config(None, [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [("model:\n  k: 2\nmodel:\n  kind: fm\n", "'model' is given twice"), ("label,ad\n1,a\n", "write data.train=")],
)
def test_invalid_file_raises_error_with_cause(tmp_path, text, message):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(DlfmError, match=message):
        load_config(tmp_path / "config.yaml")


@pytest.mark.parametrize("path", sorted((REPOSITORY_ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_example_config_is_valid(path):
    assert load_config(path) != load_config()


@pytest.mark.parametrize(
    ("value", "expected"),
    [("false", False), ("no", False), ("''", False), ("true", True), ("null", True), ("my/cache", "my/cache")],
)
def test_cache_setting_is_directory_or_boolean(value, expected):
    assert load_config({}, [f"data.cache={value}"]).data.cache == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [("data.encoding=klingon", "is not an encoding"), ("data.libsvm_fields={a: [0, 5], b: [5, 9]}", "may overlap")],
)
def test_invalid_reader_option_is_rejected(override, message):
    with pytest.raises(DlfmError, match=message):
        load_config({}, [override])


@pytest.mark.parametrize("text", [*" ,|-~#:*&!%@>?[{'\t", "::", "a: b", "clicks #1", "*.csv", "{a,b}.csv"])
def test_text_override_is_verbatim_and_survives_dump(tmp_path, text):
    keys = ("multi_separator", "separator", "label", "time", "train", "ignore")
    config = load_config(None, [f"data.{key}={text}" for key in keys])
    assert [getattr(config.data, key) for key in keys] == [text, text, text, text, [text], [text]]
    (tmp_path / "config.yaml").write_text(dump_config(config))
    assert load_config(tmp_path / "config.yaml") == config


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("data.separator=, ", ", "),
        (r"data.separator=\t", "\t"),
        (r'data.separator="\x01"', "\x01"),
        ("data.multi_separator=' '", " "),
        ("data.multi_separator=", "|"),
        ("data.multi_separator=null", "|"),
        ("data.label = click", "click"),
        ("data.label=[click]", "[click]"),
        ("data.ad= [a, b]", ["a", "b"]),
        ("data.columns=[label,0,a]", ["label", "0", "a"]),
        ("data.columns=label, a", ["label", "a"]),
        ("data.label_threshold=3.5", 3.5),
        ("train.shuffle=auto", "auto"),
        ("train.shuffle=false", False),
    ],
)
def test_override_has_expected_value(override, expected):
    assert flatten_config(load_config(None, [override]))[override.partition("=")[0].strip()] == expected
