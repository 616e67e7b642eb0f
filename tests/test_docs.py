import pkgutil
import re
import shlex
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow.csv
import pytest
from typer.testing import CliRunner

import dlfm_jax as dlfm
from dlfm_jax.cli import app
from dlfm_jax.config import CONFIG_KEYS, REGISTERED_MODELS, REGISTERED_STRATEGIES
from dlfm_jax.experiments.sweep_config import load_sweep

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def read_page(page):
    return (ROOT / page).read_text("utf-8")


def run_python_examples(page):
    namespace = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", read_page(page), re.DOTALL)), namespace)
    return namespace


def run_commands(page):
    commands = re.findall(r"^dlfm (.*)", read_page(page), re.MULTILINE)
    assert commands
    for command in commands:
        result = CliRunner().invoke(app, shlex.split(command))
        assert result.exit_code == 0, f"{command}: {result.output}"


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_page(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", read_page(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"


@pytest.mark.usefixtures("enable_selection")
def test_readme_example_trains_a_model():
    assert run_python_examples("README.md")["run"].summary["progressive"]["auc"] > 0.6


@pytest.mark.usefixtures("enable_selection")
def test_readme_commands_succeed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log = dlfm.simulate(1000).select(["label", "age", "ad", "campaign", "timestamp"])
    for name in ("clicks.csv", "tomorrow.csv"):
        pyarrow.csv.write_csv(log.rename_columns({"timestamp": "id"}), name)
    run_commands("README.md")
    assert pyarrow.csv.read_csv("pctr.csv").shape == (1000, 2)


@pytest.mark.usefixtures("enable_selection")
def test_tutorial_runs_on_a_log_in_criteo_format(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for name, row_count in (("past.txt", 400), ("future.txt", 100)):
        cells = rng.integers(4, size=(row_count, 40))
        rows = [[row[0] % 2, *row[1:14], *(f"{value:08x}" for value in row[14:])] for row in cells]
        Path(name).write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))
    run_commands("docs/tutorial.md")
    assert dlfm.inspect("half")["parameters"] <= dlfm.inspect("uniform")["parameters"] / 2
    assert run_python_examples("docs/tutorial.md")["probabilities"].shape == (100,)


@pytest.mark.usefixtures("enable_selection")
def test_commands_for_resuming_and_warm_starts_succeed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("clicks.csv", "monday.csv", "tuesday.csv"):
        pyarrow.csv.write_csv(dlfm.simulate(1000).select(["label", "age", "geo", "ad"]), name)
    run_commands("docs/training.md")
    assert [block["start"] for block in dlfm.inspect("wider")["blocks"]] == [8, 8, 8]


def test_paper_tables_name_existing_functions_and_keys():
    rows = [line.split("|") for line in read_page("docs/papers.md").splitlines() if line.startswith("| ")]
    function_names = [name for row in rows for name in re.findall(r"`([\w.]+)", row[3])]
    keys = [name for row in rows for name in re.findall(r"`([\w.]+)", row[4])]
    assert len(function_names) > 40
    assert all(callable(pkgutil.resolve_name(f"dlfm_jax.{name}")) for name in function_names)
    assert set(keys) <= set(CONFIG_KEYS)


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_code_guides_name_existing_objects(page):
    names = set(re.findall(r"`([a-z]+\.[\w.]+)`", read_page(page)))
    assert len(names) > 5
    for name in names:
        pkgutil.resolve_name(f"dlfm_jax.{name}")


def test_pure_functions_example_finds_the_interaction():
    assert run_python_examples("docs/architecture.md")["lengths"][0, 1] == 6


def test_registered_model_and_strategy_train_and_are_stored(tmp_path):
    with patch.dict(REGISTERED_MODELS), patch.dict(REGISTERED_STRATEGIES):
        namespace = run_python_examples("docs/extending.md")
        model = namespace["sampled"].model
        rows = namespace["log"][:100]
        dlfm.save_model(model, tmp_path / "model")
        assert dlfm.predict(tmp_path / "model", rows) == pytest.approx(dlfm.predict(model, rows), abs=1e-6)
        assert min(namespace[run].summary["progressive"]["auc"] for run in ("bounded", "sampled")) > 0.58
        with pytest.raises(dlfm.DlfmError, match="without `sides`"):
            dlfm.Ranker(model, rows)
    with pytest.raises(dlfm.DlfmError, match="register_model"):
        dlfm.load_model(tmp_path / "model")


@pytest.mark.usefixtures("enable_selection")
def test_serving_example_ranks_ads():
    namespace = run_python_examples("docs/serving.md")
    assert namespace["ranked"].shape == (2, 6)
    assert namespace["probabilities"].shape == (2, 4)


@pytest.mark.usefixtures("enable_selection")
def test_workbench_examples_record_cycles_and_cross_validate():
    namespace = run_python_examples("docs/workbench.md")
    assert namespace["logged"][-1][0] == 20_000
    assert namespace["scores"].min() > 0.55


@pytest.mark.parametrize(("name", "trial_count"), [("grid", 16), ("optuna", 32)])
def test_shipped_sweeps_define_valid_trials(name, trial_count):
    configs = []
    sweep = load_sweep(ROOT / f"configs/sweeps/{name}.yaml", {})
    sweep.evaluate_points(lambda points: [configs.append(dlfm.load_config(sweep.base | point)) for point in points])
    assert len({repr(config) for config in configs}) * max(len(sweep.seeds), 1) == trial_count
