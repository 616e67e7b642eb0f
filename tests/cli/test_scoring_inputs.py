"""The options and the warnings of the commands that score a log with a trained model."""

import json
import shlex
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

import dlfm_jax as dlfm
from dlfm_jax.cli import app

SETTINGS = "data.ad=[ad] optimizer.learning_rate=0.1 train.epochs=1"
RNG = np.random.default_rng(0)
LOG = pl.DataFrame(
    {
        "label": RNG.integers(2, size=400),
        "day": RNG.choice(["2024-03-01", "2024-03-02"], 400),
        "ad": RNG.choice(["a", "b", "c"], 400),
    }
)


def run_command(command, exit_code=0):
    result = CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def write_vw(path, extra_namespace=""):
    Path(path).write_text("".join(f"{label} |day {day} |ad {ad}{extra_namespace}\n" for label, day, ad in LOG.rows()))


@pytest.fixture(scope="module", autouse=True)
def train_models(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("scoring")):
        LOG.write_csv("log.csv")
        write_vw("log.vw")
        Path("ads.csv").write_text("ad\na\nb\n")
        run_command(f"train data.train=log.csv {SETTINGS} --out run")
        run_command(f"train data.train=log.vw {SETTINGS} --out vw_run")
        yield


@pytest.mark.parametrize("names", ["ad,label,day", "[ad,label,day]"])
def test_columns_and_separator_describe_file_without_header(names):
    Path("bare.dat").write_text("".join(f"{ad}::{label}::{day}\n" for label, day, ad in LOG.rows()))
    options = f"--columns {names} --separator ::"
    run_command(f"predict run bare.dat {options} --out out.csv")
    expected = dlfm.predict("run", LOG).tolist()
    assert pl.read_csv("out.csv")["pctr"].to_list() == expected
    assert dlfm.predict("run", "bare.dat", columns=["ad", "label", "day"], separator="::").tolist() == expected
    assert json.loads(run_command(f"evaluate run bare.dat {options} --json").stdout) == dlfm.evaluate("run", LOG)


def test_label_threshold_evaluates_ratings():
    LOG.with_columns(label=pl.col("label") * 2 + 2.5).write_csv("ratings.csv")
    metrics = json.loads(run_command("evaluate run ratings.csv --label-threshold 4 --json").stdout)
    assert metrics == dlfm.evaluate("run", LOG)
    assert "finite" in run_command("evaluate run ratings.csv --label-threshold nan", exit_code=1).stderr


@pytest.mark.parametrize(("model", "data", "text"), [("vw_run", "new.vw", "'geo'"), ("run", "new.csv", "01/03/2024")])
def test_mismatch_is_reported_by_each_command_and_function(model, data, text, caplog):
    write_vw("new.vw", " |geo paris")
    LOG.with_columns(day=pl.lit("01/03/2024")).write_csv("new.csv")
    for command in (
        f"predict {model} {data} --out out.csv",
        f"evaluate {model} {data}",
        f"rank {model} --users {data} --ads ads.csv --out ranked.csv",
        f"evaluate {model} {data} --json",
    ):
        result = run_command(command)
        [warning] = [line for line in result.stderr.splitlines() if line.startswith("Warning: ")]
        assert text in warning
        assert "Unseen values: none" not in result.output
    assert json.loads(result.stdout)["rows"] == len(LOG)
    caplog.clear()
    dlfm.predict(model, data)
    dlfm.evaluate(model, data)
    dlfm.Ranker(model, "ads.csv").rank(data)
    assert [text in message for message in caplog.messages] == [True] * 3


@pytest.mark.parametrize("arguments", ["run log.csv", "vw_run log.vw"])
def test_matching_log_has_no_warning(arguments):
    result = run_command(f"predict {arguments} --out out.csv")
    assert "Warning" not in result.stderr
    assert "Unseen values: none." in result.stderr


def test_empty_record_is_predicted_but_neither_evaluated_nor_ranked():
    Path("gap.csv").write_text("label,day,ad\n1,2024-03-01,a\n,,\n0,2024-03-02,b\n")
    assert len(dlfm.predict("run", "gap.csv")) == 3
    metrics = dlfm.evaluate("run", "gap.csv")
    assert (metrics["rows"], metrics["skipped"]) == (2, {"empty": 1})
    assert "Records: 1 skipped (1 empty)." in run_command("evaluate run gap.csv").stdout
    Path("gap_ads.csv").write_text("ad,bid\na,1\n,\nb,1\n")
    ranked = dlfm.Ranker("run", "gap_ads.csv").rank({"day": "2024-03-01"}, top=3)
    assert sorted(ranked["ad_row"].to_pylist()) == [0, 2]


@pytest.mark.slow
def test_dash_reads_standard_input():
    for command in (f"train data.train=- data.format=vw {SETTINGS} --out piped", "predict piped - --out piped.csv"):
        arguments = [sys.executable, "-m", "dlfm_jax", *command.split()]
        subprocess.run(arguments, input=Path("log.vw").read_bytes(), check=True, capture_output=True)
    assert pl.read_csv("piped.csv")["pctr"].to_list() == dlfm.predict("vw_run", "log.vw").tolist()
