"""The names that users' programs, command lines and config files depend on.

A failure here is a breaking change. The lists are literal, so that a rename cannot change them along with the code.
"""

import dataclasses
import inspect
import pkgutil
import tomllib
from pathlib import Path

import pytest
import typer

import dlfm_jax
from dlfm_jax.cli import app
from dlfm_jax.config import CONFIG_KEYS, load_config
from dlfm_jax.config.defaults import TUNING_BOUNDS
from dlfm_jax.experiments.papers.experiment_config import SIMULATED_KEY

REPOSITORY_ROOT = Path(__file__).parents[1]

NAMES = {
    "dlfm_jax": """Config DLFMClassifier DlfmError Marketplace Ranker Run TrainedModel auction demo evaluate export
        inspect load_config load_model predict predict_file predict_table rank_file register_model register_strategy
        reproduce save_model simulate sweep train write_report""",
    "dlfm_jax.cli": "app",
    "dlfm_jax.core": """Algorithm Batch Group Hyperparameters State entry_losses init log_loss steps terms to_devices
        to_host""",
    "dlfm_jax.data": "write_table",
    "dlfm_jax.layout": "Layout Role Structure searchable_layout",
    "dlfm_jax.models": "Tokens block_products ffm linear_term",
    "dlfm_jax.optim": "adagrad ftrl offset_adagrad sgd",
    "dlfm_jax.report": """allocation block_lengths calibration field_values lift_over_time loss_over_time pair_values
        size_against_loss""",
    "dlfm_jax.search": "Budget Origin Ranking allocate educated_init end_cycle greedy",
    "dlfm_jax.training": """Checkpointed CycleEnded Diverged Progress Reading Selected Selecting Started Validated
        Warned""",
}

KEYWORD_PARAMETERS = {
    "dlfm_jax:train": "init_from out resume callback",
    "dlfm_jax:sweep": "out callback",
    "dlfm_jax:predict": "columns separator",
    "dlfm_jax:predict_table": "columns separator",
    "dlfm_jax:predict_file": "columns separator overwrite",
    "dlfm_jax:evaluate": "columns separator label_threshold",
    "dlfm_jax:export": "overwrite",
    "dlfm_jax:rank_file": "overwrite",
    "dlfm_jax:save_model": "overwrite",
    "dlfm_jax:write_report": "overwrite",
    "dlfm_jax.data:write_table": "overwrite",
    "dlfm_jax:Ranker": "unshown",
    "dlfm_jax:Ranker.rank": "users top reserve eligible history",
    "dlfm_jax:register_model": "like sides",
    "dlfm_jax:DLFMClassifier": """kind k ad_fields budget shuffle config strategy optimizer learning_rate l1 l2
        batch_size epochs categorical numeric multi random_state""",
    "dlfm_jax:DLFMClassifier.fit": "sample_weight",
    "dlfm_jax:DLFMClassifier.partial_fit": "sample_weight",
    "dlfm_jax.core:Batch": "ids values labels weights fields",
    "dlfm_jax.core:Group": "spread noise",
    "dlfm_jax.core:Hyperparameters": "linear factors",
    "dlfm_jax.core:init": "algorithm hyper layout mesh",
    "dlfm_jax.layout:Structure": "sizes blocks lengths shared",
    "dlfm_jax.layout:searchable_layout": "structure lengths",
    "dlfm_jax.models:ffm.structure": "sizes k",
    "dlfm_jax.models:ffm.forward": "layout private",
    "dlfm_jax.optim:adagrad": "learning_rate",
    "dlfm_jax.optim:offset_adagrad": "learning_rate",
    "dlfm_jax.optim:ftrl": "learning_rate beta l1",
    "dlfm_jax.optim:sgd": "learning_rate",
    "dlfm_jax.report:lift_over_time": "runs baseline",
    "dlfm_jax.search:Origin": "field rows",
    "dlfm_jax.search:end_cycle": "decay",
}

POSITIONAL_PARAMETERS = {
    "dlfm_jax:train": "config data",
    "dlfm_jax:predict": "model data",
    "dlfm_jax:predict_table": "model data",
    "dlfm_jax:predict_file": "model data out",
    "dlfm_jax:evaluate": "model data",
    "dlfm_jax:simulate": "rows",
    "dlfm_jax:export": "model out dtype",
    "dlfm_jax:Ranker": "model ads",
    "dlfm_jax:sweep": "source data",
    "dlfm_jax:write_report": "runs out",
    "dlfm_jax:register_model": "name structure forward",
    "dlfm_jax:register_strategy": "name strategy",
}

MEMBERS = {
    "dlfm_jax:Run": "model summary history progressive",
    "dlfm_jax:TrainedModel": "fields",
    "dlfm_jax:Ranker": "rank pctr with_ads with_bids without",
    "dlfm_jax:DLFMClassifier": "fit partial_fit predict_proba",
    "dlfm_jax.core:Batch": "stacked",
    "dlfm_jax.core:Evidence": "square weight",
    "dlfm_jax.core:Losses": "full shifted",
    "dlfm_jax.core:State": "layout evidence",
    "dlfm_jax.data:Buckets": "name treatment",
    "dlfm_jax.data:Categories": "name treatment",
    "dlfm_jax.data:Multiplier": "name treatment",
    "dlfm_jax.experiments.sweeps:SweepResult": "results point",
    "dlfm_jax.layout:Layout": "role block used lengths",
    "dlfm_jax.layout:Role": "FREE LIVE GREENHOUSE",
    "dlfm_jax.models:Tokens": "by_field",
    "dlfm_jax.search:Budget": "of prices",
    "dlfm_jax.search:Move": "action block reason z",
    "dlfm_jax.search:Ranking": "benefit young weakest ripest moves",
    "dlfm_jax.search:StrategyContext": "limit significance progress rng",
    "dlfm_jax.storage.packing": "pack unpack",
    "dlfm_jax.training:CycleEnded": "record",
}

COMMANDS = {
    "demo": "--out --rows --seed --overwrite",
    "train": "[CONFIG.yaml] [KEY=VALUE]... --out --overwrite --resume",
    "predict": "MODEL DATA --out --keep --format --encoding --columns --separator --overwrite",
    "evaluate": "MODEL DATA --by --negative-rate --label-threshold --format --encoding --columns --separator --json",
    "inspect": "MODEL --json",
    "simulate": "--out --rows --seed --click-rate --drift --days --ad-lifetime --overwrite",
    "export": "MODEL --out --dtype --overwrite",
    "rank": "MODEL --users --ads --out --top --reserve --eligible --history --unshown --encoding --overwrite",
    "sweep": "SWEEP.yaml [KEY=VALUE]... --out --overwrite --resume",
    "report": "RUN --out --baseline --overwrite",
    "reproduce": "NAME [KEY=VALUE]... --out --overwrite",
}

SECTION_KEYS = {
    "data": """train valid test split window format encoding columns separator libsvm_fields cache cache_size label
        label_threshold ad user linear_only ignore weight impressions negative_rate time time_format section categorical
        numeric log_squared multiplier multi weighted multi_separator buckets edges hash_bits min_count forget_after""",
    "model": """kind k k_single k_pair lengths variance linear bias init_bias init_mean init_spread init_noise
        ad_init_scale""",
    "optimizer": """name learning_rate linear_scale ad_scale coupling_scale size_exponent l1 l2 initial_accumulator
        alpha beta half_life max_weight""",
    "search": """strategy budget entries_only max_parameters cycle ramp_rows moves step_exponent significance decay tune
        tune_only metric past_winners group_size""",
    "train": "batch_size warmup_rows seed epochs patience shuffle keep_predictions checkpoint_rows init_from backend",
    "devices": "count spread coordinator processes process",
}

CONFIG_VALUES = {
    "data.format": "csv parquet libffm libsvm vw criteo avazu",
    "data.time_format": "seconds day_first month_first year_first YYYYMMDD YYMMDDHH spreadsheet",
    "data.libsvm_fields": "position",
    "data.cache": "false",
    "data.forget_after": "90s 15min 3h 30d 2w",
    "model.kind": "offset ffm fm lr fwfm fmfm",
    "optimizer.name": "adagrad offset_adagrad ftrl sgd",
    "search.strategy": "greedy population random none",
    "search.metric": "logloss sauc",
    "train.shuffle": "true false auto",
    "train.backend": "auto numba xla",
    "devices.count": "all",
    "devices.spread": "tables members",
    "devices.coordinator": "auto",
}

TUNABLE_KEYS = "learning_rate linear_scale coupling_scale ad_scale initial_accumulator alpha beta l1 l2"

FILE_KEYS = {
    "dlfm_jax.experiments.sweep_config:SweepConfig": """base grid random optuna trials seeds sampler_seed metric
        group_size keep_runs""",
    "dlfm_jax.experiments.papers.experiment_config:ExperimentConfig": """experiment seeds rows drift base arms
        fields margin days requests candidates judge""",
    "dlfm_jax.experiments.sweep_config:Range": "low high log integer",
    "dlfm_jax.experiments.papers.experiment_config:Arm": "settings each tune later",
}

REPOSITORY_FILES = {
    "configs": "avazu.yaml criteo.yaml daily.yaml fm_sgd.yaml ftrfl.yaml population.yaml sweeps/grid.yaml",
    "configs/experiments": "offline.yaml online.yaml emi.yaml ftrfl.yaml drift.yaml size.yaml",
    "benchmarks": """accelerator.py accuracy.py ftrfl.py population.py robustness.py scale.py serving.py speed.py
        warm_start.py workbench.py year.py""",
}


def get_member_names(owner):
    """Return the attributes of the class or module `owner`, including dataclass fields without a default."""
    fields = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
    return {*dir(owner), *(field.name for field in fields)}


@pytest.mark.parametrize("module_name", NAMES)
def test_module_exports_names(module_name):
    module = pkgutil.resolve_name(module_name)
    for name in NAMES[module_name].split():
        assert name in module.__all__
        assert getattr(module, name) is not None


def test_every_top_level_export_can_be_imported():
    assert [name for name in dlfm_jax.__all__ if not hasattr(dlfm_jax, name)] == []


@pytest.mark.parametrize("path", KEYWORD_PARAMETERS)
def test_callable_accepts_keywords(path):
    signature = inspect.signature(pkgutil.resolve_name(path))
    keywords = KEYWORD_PARAMETERS[path].split()
    assert set(keywords) <= set(signature.parameters)
    signature.bind_partial(**dict.fromkeys(keywords))


@pytest.mark.parametrize("path", POSITIONAL_PARAMETERS)
def test_callable_accepts_positional_arguments_in_order(path):
    expected_names = POSITIONAL_PARAMETERS[path].split()
    arguments = inspect.signature(pkgutil.resolve_name(path)).bind_partial(*expected_names).arguments
    assert list(arguments) == expected_names


@pytest.mark.parametrize("path", MEMBERS)
def test_class_or_module_has_members(path):
    assert set(MEMBERS[path].split()) - get_member_names(pkgutil.resolve_name(path)) == set()


def test_fitted_classifier_has_attributes():
    log = dlfm_jax.simulate(200)
    classifier = dlfm_jax.DLFMClassifier().fit(log.select(["age", "ad"]), log["label"].to_numpy())
    assert isinstance(classifier.model_, dlfm_jax.TrainedModel)
    assert classifier.summary_["progressive"]["rows"] == classifier.history_[-1]["rows"] == 200


def test_program_has_commands_with_arguments_and_flags():
    program = typer.main.get_command(app)
    usages = {}
    for name, command in program.commands.items():
        arguments = [parameter.metavar for parameter in command.params if parameter.param_type_name == "argument"]
        options = [parameter for parameter in command.params if parameter.param_type_name == "option"]
        usages[name] = " ".join([*arguments, *(flag for option in options for flag in option.opts)])
    assert usages == COMMANDS
    assert [parameter.opts for parameter in program.params] == [["--version"]]


def test_config_has_keys():
    assert list(CONFIG_KEYS) == [f"{section}.{key}" for section, keys in SECTION_KEYS.items() for key in keys.split()]


@pytest.mark.parametrize("key", CONFIG_VALUES)
def test_config_accepts_values(key):
    for value in CONFIG_VALUES[key].split():
        load_config(None, [f"{key}={value}"])


def test_null_restores_default_of_every_key():
    assert load_config(None, [f"{key}=null" for key in CONFIG_KEYS]).model_dump() == load_config().model_dump()


def test_population_can_tune_optimizer_keys():
    assert set(TUNING_BOUNDS) == set(TUNABLE_KEYS.split())


@pytest.mark.parametrize("path", FILE_KEYS)
def test_sweep_or_experiment_file_has_keys(path):
    fields = pkgutil.resolve_name(path).model_fields
    assert {field.alias or name for name, field in fields.items()} >= set(FILE_KEYS[path].split())


def test_experiment_file_has_key_for_simulator_settings():
    assert SIMULATED_KEY == "simulated"


@pytest.mark.parametrize("directory", REPOSITORY_FILES)
def test_repository_has_documented_files(directory):
    paths = [REPOSITORY_ROOT / directory / name for name in REPOSITORY_FILES[directory].split()]
    assert [path for path in paths if not path.is_file()] == []


def test_distribution_has_program_and_extras():
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert "dlfm" in project["scripts"]
    assert {"test", "optuna", "sklearn", "benchmarks"} <= set(project["optional-dependencies"])
