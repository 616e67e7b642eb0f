"""No command or function replaces an input, nor a file of another kind without `overwrite`."""

import gzip
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pytest
from typer.testing import CliRunner

import dlfm_jax as dlfm
from dlfm_jax import DlfmError
from dlfm_jax.cli import app
from dlfm_jax.overwrite import check_not_input

SETTINGS = "data.user=[section,age] data.ad=[ad] model.kind=lr optimizer.learning_rate=0.1 train.epochs=1"
COMMANDS = {
    "predict": "predict run log.csv",
    "export": "export run",
    "rank": "rank run --users users.csv --ads ads.csv",
    "simulate": "simulate --rows 20",
}
USER_LOG = "label,ad,pctr\n1,a,0.5\n0,b,0.25\n"


def run_command(command, exit_code=0):
    result = CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(command, message):
    files = read_files()
    assert message in run_command(command, exit_code=1).stderr
    assert read_files() == files


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("template")
    dlfm.data.write_table(dlfm.simulate(300), directory / "log.csv")
    dlfm.train(dlfm.load_config(None, SETTINGS.split()), directory / "log.csv", out=directory / "run")
    (directory / "users.csv").write_text("section,age\n1,2\n")
    (directory / "ads.csv").write_text("ad,bid\n1,2\n")
    return directory


@pytest.fixture(autouse=True)
def enter_copy_of_template(template_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(template_directory, tmp_path / "copy"))


@pytest.mark.parametrize("file_name", ["out.csv", "out.tsv.gz", "out.parquet"])
@pytest.mark.parametrize("name", COMMANDS)
def test_command_replaces_only_its_own_output_without_overwrite(name, file_name):
    Path(file_name).touch()
    run_command(f"{COMMANDS[name]} --out {file_name}")
    run_command(f"{COMMANDS[name]} --out {file_name}")
    for other_name in COMMANDS.keys() - {name}:
        assert_refused(f"{COMMANDS[other_name]} --out {file_name}", "--overwrite")


@pytest.mark.parametrize("out", ["mine.html", "missing/../mine.html", "link.html"])
@pytest.mark.parametrize("command", [*COMMANDS.values(), "report run"])
def test_command_keeps_user_file(command, out):
    Path("mine.html").write_text(USER_LOG)
    Path("link.html").symlink_to("mine.html")
    assert_refused(f"{command} --out {out}", "--overwrite")


@pytest.mark.parametrize("command", COMMANDS.values())
def test_overwrite_replaces_user_file(command):
    Path("mine.csv").write_text(USER_LOG)
    run_command(f"{command} --out mine.csv --overwrite")
    assert Path("mine.csv").read_bytes() != USER_LOG.encode()


@pytest.mark.slow
def test_report_replaces_user_file_with_overwrite_and_then_itself():
    Path("run/report.html").write_text("<!doctype html><title>Notes</title>")
    assert_refused("report run", "--overwrite")
    run_command("report run --overwrite")
    run_command("report run")


@pytest.mark.parametrize("file_name", ["out.csv", "out.parquet"])
def test_predictions_replace_predictions_with_other_kept_columns(file_name):
    Path("new.csv").write_text('section,age,ad,"=a,b"\n1,2,3,"x\n""y"\n1,2,3,\n')
    for kept_names in (["=a,b", "ad"], [], ["age"]):
        assert dlfm.predict_file("run", "new.csv", file_name, keep=kept_names)["rows"] == 2


@pytest.mark.parametrize(
    ("file_name", "write_log"),
    [
        ("mine.csv", lambda columns, path: pd.DataFrame(columns).to_csv(path, index=False)),
        ("mine.csv.gz", lambda columns, path: path.write_bytes(gzip.compress(b"ad,pctr\n7,0.5\n"))),
        ("mine.csv", lambda columns, path: pyarrow.csv.write_csv(pa.table(columns), path)),
        ("mine.parquet", lambda columns, path: pd.DataFrame(columns).to_parquet(path)),
        ("mine.parquet", lambda columns, path: pl.DataFrame(columns).write_parquet(path)),
        ("mine.parquet", lambda columns, path: dlfm.data.write_table(pa.table(columns | {"ad": [1, 2]}), path)),
    ],
)
def test_user_log_with_columns_of_predictions_is_kept(file_name, write_log):
    write_log({"ad": ["a,b", "c"], "pctr": [0.5, 0.25]}, Path(file_name))
    assert_refused(f"predict run log.csv --keep ad --out {file_name}", "is not an earlier file of predictions")


def test_models_and_exports_do_not_replace_each_other():
    model = dlfm.load_model("run")
    dlfm.export(model, "served")
    with pytest.raises(DlfmError, match="is not an earlier export"):
        dlfm.export(model, "run/model.safetensors")
    for path in ("served", "missing/../log.csv"):
        with pytest.raises(DlfmError, match="overwrite=True"):
            dlfm.save_model(model, path)
    dlfm.save_model(model, "served", overwrite=True)
    dlfm.save_model(model, "served")
    assert dlfm.load_model("served").is_trainable


def test_write_table_replaces_only_its_own_table_with_the_same_columns():
    table = pa.table({"label": [1], "ad": ["a"], "pctr": [0.5]})
    Path("mine.csv").write_text(USER_LOG)
    for path in ("mine.csv", "log.csv"):
        with pytest.raises(DlfmError, match="overwrite=True"):
            dlfm.data.write_table(table, path)
    dlfm.data.write_table(table, "mine.csv", overwrite=True)
    dlfm.data.write_table(pa.concat_tables([table] * 200), "mine.csv")
    dlfm.data.write_table(table[:0], "mine.csv")
    assert Path("mine.csv").read_text() == "label,ad,pctr\n"


@pytest.mark.parametrize(
    "command",
    [
        "predict run log.csv --out ./run/../log.csv",
        "predict run log.csv --out missing/../log.csv",
        "predict run log.csv --out symbolic.csv",
        "predict run log.csv --out hard.csv",
        "predict run 'l*.csv' --out log.csv",
        "predict run ~/log.csv --out log.csv",
        "predict run parts --out parts/day=1/0.csv",
        "predict run log.csv --out run/model.safetensors",
        "export run --out run/model.safetensors",
        "rank run --users users.csv --ads ads.csv --out users.csv",
        "rank run --users users.csv --ads ads.csv --eligible log.csv --out log.csv",
        "train run/config.yaml --out run",
        "train data.train=log.csv train.init_from=run --out run",
        "train data.train=log.csv data.test=parts/progressive.csv --out parts",
        "sweep sweep.yaml data.train=log.csv --out parts",
        "sweep best.yaml data.train=log.csv --out .",
        "sweep sweep.yaml data.train=results.csv --out .",
        "reproduce offline data.train=offline.csv --out .",
    ],
)
def test_input_is_kept_even_with_overwrite(command, monkeypatch):
    monkeypatch.setenv("HOME", os.getcwd())
    Path("parts/day=1").mkdir(parents=True)
    for name in ("parts/day=1/0.csv", "parts/progressive.csv", "results.csv", "offline.csv"):
        shutil.copyfile("log.csv", name)
    Path("parts/best.yaml").write_text("model: {k: 2}")
    Path("best.yaml").write_text("seeds: [0]")
    Path("sweep.yaml").write_text("base: parts/best.yaml\nseeds: [0]\n")
    Path("symbolic.csv").symlink_to("log.csv")
    Path("hard.csv").hardlink_to("log.csv")
    assert_refused(f"{command} --overwrite", "is one of the inputs")


def test_train_function_keeps_its_config_file():
    with pytest.raises(DlfmError, match="is one of the inputs"):
        dlfm.train("run/config.yaml", out="run", overwrite=True)


def test_file_on_standard_input_is_an_input():
    program = "import pathlib, dlfm_jax.overwrite as o; o.check_not_input([pathlib.Path('log.csv')], ['-'])"
    with open("log.csv") as file:
        result = subprocess.run([sys.executable, "-c", program], stdin=file, capture_output=True, text=True)
    assert "is one of the inputs" in result.stderr
    check_not_input([Path("log.csv")], ["-", None, pa.table({})])


@pytest.mark.parametrize("file_name", ["config.yaml", "summary.json", "history.jsonl", "progressive.csv"])
def test_resumed_run_keeps_user_file(file_name):
    def interrupt(event):
        if isinstance(event, dlfm.training.Started):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        dlfm.train("run/config.yaml", out="unfinished", callback=interrupt)
    Path("unfinished", file_name).write_text('{"model": {"k": 8}}\n')
    assert_refused("train --resume --out unfinished", f"{file_name} exists and is not")


@pytest.mark.parametrize("file_name", ["results.csv", "best.yaml", "trials.jsonl"])
def test_repeated_sweep_keeps_user_file(file_name):
    Path("sweep.yaml").write_text("base: run/config.yaml\nseeds: [0]\n")
    run_command("sweep sweep.yaml --out sweep")
    run_command("sweep sweep.yaml --out sweep")
    Path("sweep", file_name).write_text('{"model": {"k": 8}}\n')
    assert_refused("sweep sweep.yaml --out sweep", f"{file_name} exists and is not")
