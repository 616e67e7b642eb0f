import numpy as np
import polars as pl
import pytest

from dlfm_jax import DlfmError

from preparation import draw_labels, make_log, prepare_log

LOG = make_log(5000, -1.5)
ROW_INDEX = pl.int_range(pl.len())
IS_CLICK = pl.col("label") == 1
CLICK_TIME = pl.when(IS_CLICK).then(pl.format("at {}", ROW_INDEX))
DWELL_TIME = pl.col("label") * (ROW_INDEX + 0.5)
LEAK_ERROR = r"'after' leaks the label.*data\.ignore"

LEAKING_COLUMNS = {
    "inverted label": 1 - pl.col("label"),
    "rating": 3 * pl.col("label") + ROW_INDEX % 3,
    "click time": CLICK_TIME,
    "dwell time": DWELL_TIME,
    "click time of a tenth of the clicks": pl.when(ROW_INDEX % 10 == 0).then(CLICK_TIME),
    "flag of some clicks": IS_CLICK & (ROW_INDEX % 4 == 0),
    "cost that is zero or empty": pl.when(ROW_INDEX % 3 > 0).then(pl.col("label") * (ROW_INDEX % 40)),
    "placeholder date": pl.when(ROW_INDEX % 2 == 0).then(CLICK_TIME).fill_null("1970-01-01"),
    "a few stray non-clicks": pl.when(IS_CLICK & (ROW_INDEX % 2 == 0) | (ROW_INDEX % 2500 == 1)).then(ROW_INDEX),
    "set only for non-clicks": pl.when(~IS_CLICK).then(ROW_INDEX % 7),
}


@pytest.mark.parametrize("name", LEAKING_COLUMNS)
def test_leaking_column_is_refused(name):
    with pytest.raises(DlfmError, match=LEAK_ERROR):
        prepare_log(LOG.with_columns(after=LEAKING_COLUMNS[name]))


@pytest.mark.parametrize(
    "settings",
    [{f"data__{key}": "after"} for key in ("categorical", "numeric", "multiplier", "log_squared", "multi")]
    + [{"data__min_count": 5}, {"data__hash_bits": 20}],
    ids=str,
)
def test_leak_is_refused_under_any_treatment(settings):
    with pytest.raises(DlfmError, match=LEAK_ERROR):
        prepare_log(LOG.with_columns(after=pl.when(IS_CLICK & (ROW_INDEX % 2 == 0)).then(ROW_INDEX + 9)), **settings)


@pytest.mark.parametrize("log", [make_log(10_000, -6.2), LOG[:150], LOG.sort("label")], ids=["rare", "short", "sorted"])
def test_leak_is_refused_in_any_log(log):
    with pytest.raises(DlfmError, match=LEAK_ERROR):
        prepare_log(log.with_columns(after=CLICK_TIME))


@pytest.mark.parametrize("template", ["|after t{}", "|after dwell:{}", "|after a b dwell:{}"])
def test_leaking_tokens_are_refused(tmp_path, template):
    non_click_text = "|after a b" if " b " in template else ""
    lines = [
        f"{label} |u u{user} {template.format(index + 1) if label and index % 2 else non_click_text}\n"
        for index, (user, _, label) in enumerate(LOG.iter_rows())
    ]
    (tmp_path / "log.vw").write_text("".join(lines))
    with pytest.raises(DlfmError, match=LEAK_ERROR):
        prepare_log(None, data__train=str(tmp_path / "log.vw"))


@pytest.mark.parametrize("key", ["user", "ad", "linear_only"])
def test_role_key_keeps_leaking_column_with_warning(key):
    log = LOG.with_columns(after=DWELL_TIME)
    prepared = prepare_log(log, **{f"data__{key}": ["after", "user"] if key == "user" else "after"})
    assert "after" in prepared.config.data.field_names
    [warning] = prepared.warnings
    assert "'after' leaks the label" in warning
    assert prepare_log(log, data__ignore="after").warnings == []


def test_strong_features_train_without_warning():
    rng = np.random.default_rng(3)
    score = rng.normal(size=len(LOG))
    log = LOG.with_columns(
        agrees_in_19_of_20=pl.col("label") ^ pl.Series(rng.random(len(LOG)) < 0.05).cast(pl.Int64),
        retargeted=pl.when(ROW_INDEX % 2 == 0, IS_CLICK | (ROW_INDEX % 50 == 0)).then(1),
        viewable=IS_CLICK | (ROW_INDEX % 2 == 0),
        user=pl.when(IS_CLICK & (ROW_INDEX % 5 == 0)).then(-7).otherwise("user"),
    )
    assert prepare_log(log).warnings == []
    assert prepare_log(LOG.with_columns(score=score, label=draw_labels(8 * score))).warnings == []


def test_rare_tokens_of_one_click_are_no_leak():
    tags = pl.when(IS_CLICK & (pl.col("label").cum_sum() == 1)).then(pl.lit("|".join(map(str, range(900)))))
    for other_tags in ("", "a|b"):
        assert prepare_log(LOG.with_columns(tags=tags.fill_null(other_tags)), data__multi="tags").warnings == []


def test_short_separable_log_trains_with_warning():
    [warning] = prepare_log(LOG[:300].with_columns(flag=pl.col("label"))).warnings
    assert "'flag' leaks the label" in warning


def test_aggregated_rows_are_refused_for_cost_but_not_for_volume():
    rows = LOG.with_columns(shown=1 + 999 * (ROW_INDEX % 2), size=ROW_INDEX % 2 + 1)
    rows = rows.with_columns(label=pl.when(size=2).then(10 + ROW_INDEX % 9).otherwise(0))
    assert prepare_log(rows, data__impressions="shown").warnings == []
    with pytest.raises(DlfmError, match=LEAK_ERROR):
        prepare_log(rows.with_columns(after=pl.col("label") * 0.31), data__impressions="shown")
