import json
import shlex
import subprocess
import sys
from contextlib import chdir

import polars as pl
import pytest
from typer.testing import CliRunner

import dlfm_jax
from dlfm_jax.cli import app

FIELD_OVERRIDES = "data.user=[section,age] data.ad=[ad]"


def run_command(command, exit_code=0):
    result = CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


@pytest.fixture(scope="module", autouse=True)
def training_result(tmp_path_factory):
    """Train `run` on `log.csv`, in a temporary directory that is the working directory of every test."""
    with chdir(tmp_path_factory.mktemp("cli")):
        run_command("simulate --rows 3000 --out log.csv")
        with open("config.yaml", "w") as file:
            file.write("data:\n  train: log.csv\nsearch:\n  budget: 0.9\n")
        yield run_command(f"train config.yaml {FIELD_OVERRIDES} search.budget=0.5 --out run")


def test_train_reports_columns_progress_and_metrics(training_result):
    assert "age      user    8 categories" in training_result.stderr
    assert all(word in training_result.stderr for word in ("100%", "rows/s", "loss", "parameters"))
    assert "progressive  3,000" in training_result.stdout


@pytest.mark.usefixtures("enable_selection")
def test_train_prints_record_counts_and_selected_settings():
    result = run_command("train data.train=log.csv data.user=[age] model.kind=lr data.window=[0,0.9] --out selected")
    assert "Records: 3,000 read, 2,700 trained on, 300 skipped (300 outside data.window)." in result.stdout
    assert "Trying " in result.stderr
    with open("selected/summary.json") as file:
        settings = json.load(file)["selection"]["settings"]
    assert f"optimizer.learning_rate={settings['optimizer.learning_rate']:g}" in result.stdout


def test_simulate_prints_valid_train_command():
    output = run_command("simulate --rows 300 --drift 0.5 --out 'my log.parquet'").stderr
    suggested_command = output.split("dlfm ")[-1].strip()
    run_command(suggested_command + "2")  # It ends with `--out run`, which exists.
    assert len(dlfm_jax.load_model("run2").fields) == 11


def test_predict_writes_one_row_per_record_and_copies_kept_columns_verbatim():
    with open("new.csv", "w") as file:
        file.write("id,ad,age,section\n007,1,2,3\n\n7.0,unseen,2,3\n")
    run_command("predict run/model.safetensors new.csv --out out.csv --keep id")
    columns = pl.read_csv("out.csv", schema_overrides={"id": pl.String}).to_dict(as_series=False)
    assert columns == {"id": ["007", "7.0"], "pctr": dlfm_jax.predict("run", "new.csv").tolist()}


def test_evaluate_prints_json_or_table():
    metrics = json.loads(run_command("evaluate run log.csv --by section --json").stdout)
    assert list(metrics) == ["rows", "logloss", "auc", "normalized_entropy", "calibration", "sauc", "unseen"]
    assert f"{metrics['logloss']:.5f}" in run_command("evaluate run log.csv").stdout


def test_inspect_prints_json_or_length_matrix():
    description = json.loads(run_command("inspect run --json").stdout)
    assert [block["fields"] for block in description["blocks"]] == [["section"], ["age"], ["section", "age"]]
    section, age, pair = (block["length"] for block in description["blocks"])
    assert section + age + pair == description["entries"] <= 6
    rows = [line.split() for line in run_command("inspect run").stdout.splitlines()[1:3]]
    assert rows == [["1", "section", f"{section / 4:.2f}", f"{pair / 4:.2f}"], ["2", "age", f"{age / 4:.2f}"]]


def test_markup_and_control_characters_in_column_names_are_not_interpreted():
    with open("markup.csv", "w") as file:
        file.write("label,[/red]a,\x1b[2Jb\n1,x,y\n0,x,z\n")
    for result in (run_command("train data.train=markup.csv --out markup"), run_command("inspect markup")):
        assert "[/red]a" in result.output
        assert "\x1b" not in result.output


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train config.yaml --out run", "already holds"),
        ("train --out new", "no training data"),
        ("train nothing.yaml --out new", "Cannot read the config file"),
        ("train log.csv --out new", "write data.train=log.csv"),
        ("train config.yaml --out log.csv", "Cannot write a run"),
        ("predict run log.csv --out log.csv", "one of the inputs"),
        ("predict run log.csv --out run", "run is a directory"),
        ("predict nowhere log.csv --out out.csv", "no model at nowhere"),
        ("evaluate log.csv run", "not a dlfm model"),
        ("evaluate run log.csv --format parquet", "cannot be read as parquet"),
        ("simulate --click-rate 5 --out x.csv", "click rate"),
    ],
)
def test_user_error_prints_message_on_standard_error(command, message):
    result = run_command(command, exit_code=1)
    assert message in result.stderr
    assert not result.stdout


@pytest.mark.slow
def test_demo_runs_in_subprocess():
    command = [sys.executable, "-m", "dlfm_jax", "demo", "--rows", "20000", "--out", "demo"]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    uniform_parameter_count = dlfm_jax.inspect("demo/uniform")["parameters"]
    assert dlfm_jax.inspect("demo")["parameters"] <= uniform_parameter_count / 2
    assert f"{uniform_parameter_count:,}" in output


def test_warm_start_prints_kept_added_and_dropped_fields():
    output = run_command("train data.train=log.csv train.init_from=run data.user=[section,gender] --out next").stderr
    rows = [line.split() for line in output.splitlines()]
    assert ["fields", "2", "1", "1"] in rows
    assert "Fields added: gender.\nFields dropped: age.\nThe optimizer's state carries over." in output


def test_divergence_is_reported_once_with_new_learning_rate():
    result = run_command(f"train config.yaml {FIELD_OVERRIDES} optimizer.learning_rate=300 --out diverged")
    assert result.stderr.count("Training went back to row 1, with optimizer.learning_rate=150.") == 1
    assert "Now at: optimizer.learning_rate=" in result.stdout


def test_evaluate_reweights_non_clicks_of_downsampled_file():
    metrics = json.loads(run_command("evaluate run log.csv --json").stdout)
    reweighted_metrics = json.loads(run_command("evaluate run log.csv --json --negative-rate 0.1").stdout)
    assert reweighted_metrics["calibration"] > 5 * metrics["calibration"]
    assert "fraction above 0" in run_command("evaluate run log.csv --negative-rate 2", exit_code=1).stderr


def test_predict_reads_files_in_natural_order_and_reports_unseen_values():
    rows = pl.read_csv("log.csv").head(5).with_columns(ad=pl.Series([0, 1, 2, 3, 99_999]))
    for name, part in (("part2.csv", rows[:3]), ("part10.csv", rows[3:])):
        with open(name, "w", encoding="cp1252") as file:
            file.write(part.with_columns(note=pl.lit("é")).write_csv().replace("\n", "\n\n"))
    assert "name its encoding" in run_command("predict run part*.csv --out out.csv", exit_code=1).stderr
    output = run_command("predict run part*.csv --encoding cp1252 --out out.csv").stderr
    assert pl.read_csv("out.csv")["pctr"].to_list() == dlfm_jax.predict("run", rows).tolist()
    assert "Unseen values: ad " in output


def test_data_warning_is_printed_once_before_training():
    pl.read_csv("log.csv").sort("label").write_csv("sorted.csv")
    output = run_command(f"train data.train=sorted.csv {FIELD_OVERRIDES} --out sorted").stderr
    assert output.count("sorted by label") == 1
    assert output.index("sorted by label") < output.index("Training offset")


def test_resuming_finished_run_prints_its_summary():
    assert "progressive  3,000" in run_command("train --resume --out run").stdout


def test_exported_model_supports_inspect_evaluate_and_rank():
    assert "parameters in" in run_command("export run --out served.safetensors --dtype float16").stderr
    assert run_command("inspect served.safetensors").stdout == run_command("inspect run").stdout
    assert json.loads(run_command("evaluate served.safetensors log.csv --json").stdout)["rows"] == 3000
    users = pl.DataFrame({"section": [1, 2], "age": [0, 99]})
    ads = pl.DataFrame({"ad": [0, 1, 9999], "bid": [1, 0, 9]})
    users.write_csv("users.csv")
    ads.write_csv("ads.csv")
    rank_command = "rank served.safetensors --users users.csv --ads ads.csv --top 3 --reserve 0.5"
    assert "Wrote 4 slots" in run_command(f"{rank_command} --out ranked.csv").stderr
    ranked = pl.read_csv("ranked.csv")
    assert ranked.columns == ["user_row", "ad_row", "rank", "pctr", "score", "price"]
    assert ranked.select("user_row", "ad_row", "rank").rows() == [(0, 2, 1), (0, 0, 2), (1, 2, 1), (1, 0, 2)]
    rows = users[ranked["user_row"]].hstack(ads[ranked["ad_row"]])
    assert ranked["pctr"].to_list() == pytest.approx(dlfm_jax.predict("served.safetensors", rows), rel=1e-5)
    assert ranked["price"][1] == 0.5
    assert "one of the inputs" in run_command(f"{rank_command} --out ads.csv", exit_code=1).stderr
