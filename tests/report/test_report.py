import re
from base64 import b64decode
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from typer.testing import CliRunner

import dlfm_jax as dlfm
from dlfm_jax import DlfmError, report
from dlfm_jax.cli import app

from small import LOG

SPECIAL_NAMES = {"user": "<script>x()</script>", "site": "_$\\frac{$ 東京", "ad": '"a" & {{b}}\x07'}


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    log = LOG.rename(SPECIAL_NAMES).with_columns(part=LOG["site"])
    for name, settings in {"half": {"search.budget": 0.5}, "<b>$plain": {"search.strategy": "none"}}.items():
        dlfm.train(settings | {"data.section": "part"}, log, out=directory / name)
    return directory


@pytest.fixture(scope="module")
def runs():
    return dlfm.train({"search.budget": 0.5}, LOG), dlfm.train({"search.strategy": "none"}, LOG)


class ParsedPage(HTMLParser):
    """The tags and texts of a report, and the texts in each of its images."""

    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.images = {}
        self.texts = []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        if tag == "img":
            svg = b64decode(dict(attributes)["src"].removeprefix("data:image/svg+xml;base64,"))
            self.images[dict(attributes)["alt"]] = set(ElementTree.fromstring(svg).itertext())

    def handle_data(self, data):
        self.texts.append(data.strip())


def test_page_is_self_contained_has_every_plot_and_move_and_escapes_names(runs_directory):
    result = CliRunner().invoke(
        app, ["report", str(runs_directory / "half"), str(runs_directory / "<b>$plain")], catch_exceptions=False
    )
    assert result.exit_code == 0
    page = ParsedPage(runs_directory / "half/report.html")
    history = report.RunView.from_source(runs_directory / "half").history
    assert len(page.images) == 8
    assert not {"script", "b", "link"} & set(page.tags)
    assert not re.search(r"https?:|\x07", (runs_directory / "half/report.html").read_text("utf-8"))
    assert {SPECIAL_NAMES["user"], SPECIAL_NAMES["site"], '"a" & {{b}}\\x07'} <= page.images["Allocation"]
    assert {"Over <b>$plain", "sAUC lift"} <= page.images["Lift over time"]
    assert page.texts.count("add") + page.texts.count("remove") == sum(len(cycle["moves"]) for cycle in history) > 0
    assert any(SPECIAL_NAMES["user"] + " × " in text for text in page.texts)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"model.kind": "lr"},
        {"model.kind": "fm", "data.split": [0.8, 0.1, 0.1]},
        {"model.kind": "fmfm"},
        {"train.epochs": 0},
    ],
    ids=str,
)
def test_report_supports_every_kind_of_run(settings, runs, tmp_path):
    run = dlfm.train(settings, LOG, init_from=runs[0].model if "train.epochs" in settings else None)
    page = ParsedPage(dlfm.write_report([run, runs[0]], tmp_path / "page.html"))
    assert ("Allocation" in page.images) == (settings.get("model.kind") not in ("lr", "fm"))
    assert "Calibration" in page.images


def test_default_baseline_is_uniform_run_or_else_click_rate(runs):
    losses, baseline_losses = (np.array([cycle["logloss"] for cycle in run.history]) for run in runs)
    for order in (runs, runs[::-1]):
        np.testing.assert_allclose(
            report.lift_over_time(order).axes[0].lines[0].get_ydata(), 1 - losses / baseline_losses
        )
    rate = LOG["label"][: runs[0].history[0]["rows"]].mean()
    constant_loss = -rate * np.log(rate) - (1 - rate) * np.log(1 - rate)
    lifts = report.lift_over_time(runs[0]).axes[0].lines[0].get_ydata()
    assert lifts[0] == pytest.approx(1 - losses[0] / constant_loss)
    reversed_run = dlfm.train({"search.strategy": "none"}, LOG[::-1])
    assert report.lift_over_time([runs[0], reversed_run]).get_suptitle() == "Over predicting the click rate"
    with pytest.raises(DlfmError, match="all on its rows"):
        report.lift_over_time({"a": runs[0], "b": reversed_run}, baseline="b")


def test_short_last_cycle_is_merged_into_previous(runs):
    cycles = [(100, 0.5, 100, None), (200, 0.2, 100, 0.7), (225, 0.7, 25, None)]
    history = [
        {"epoch": 1, "rows": rows, "logloss": loss, "weight": weight, "clicks": 9, "sauc": sauc}
        for rows, loss, weight, sauc in cycles
    ]
    view = report.RunView({}, history, runs[0].model.config, runs[0].model)
    series = [view.get_series(key) for key in ("rows", "logloss", "sauc")]
    np.testing.assert_allclose(series, [[100, 225], [0.5, 0.3], [np.nan, 0.7]])


def test_structure_plots_show_lengths_and_most_beneficial_pair(runs):
    lengths = [block["length"] / 4 for block in dlfm.inspect(runs[0].model)["blocks"]]
    assert report.allocation(runs[0]).axes[0].images[0].get_array().compressed().tolist() == lengths
    assert report.pair_values(runs[0]).axes[0].images[0].get_array().argmax() == 2  # user × ad
    assert report.field_values(runs[0]).axes[0].get_yticklabels()[0].get_text() == "site"


def test_calibration_groups_all_rows_by_prediction(runs):
    bins = runs[0].summary["reliability"]["progressive"]
    assert np.dot(bins["weight"], bins["actual"]) == pytest.approx(LOG["label"].sum())
    assert np.dot(bins["weight"], bins["predicted"]) == pytest.approx(runs[0].progressive.sum())
    predicted, actual = report.calibration(runs[0]).axes[0].lines[0].get_data()
    assert (np.diff(predicted) > 0).all()
    assert np.abs(predicted - actual).mean() < 0.08


def test_invalid_input_is_reported(runs_directory, runs):
    with pytest.raises(DlfmError, match="not a run directory"):
        dlfm.write_report(runs_directory)
    with pytest.raises(DlfmError, match="Give out="):
        dlfm.write_report(runs)
    with pytest.raises(DlfmError, match="HTML file"):
        dlfm.write_report(runs_directory / "half", runs_directory / "half/summary.json")
