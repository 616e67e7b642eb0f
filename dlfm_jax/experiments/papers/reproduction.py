"""Running an experiment by name, and writing its result files."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import yaml

from dlfm_jax.atomic_write import replace_atomically, translate_write_errors
from dlfm_jax.config import INPUT_PATH_KEYS
from dlfm_jax.data import Data, partition_inputs
from dlfm_jax.data.write import write_tables
from dlfm_jax.errors import DlfmError
from dlfm_jax.experiments.papers.experiment_config import ExperimentConfig, load_experiment_config
from dlfm_jax.experiments.papers.ftrfl import run_ftrfl_experiment
from dlfm_jax.experiments.papers.offline import run_offline_experiment
from dlfm_jax.experiments.papers.online import run_online_experiment
from dlfm_jax.experiments.papers.recovery import run_drift_experiment, run_emi_experiment
from dlfm_jax.experiments.papers.results import ExperimentResult, convert_to_long_format
from dlfm_jax.experiments.papers.runner import ExperimentRunner
from dlfm_jax.experiments.papers.size import run_size_experiment
from dlfm_jax.overwrite import check_not_input
from dlfm_jax.report.figures import render_svg

EXPERIMENTS: dict[str, Callable[[ExperimentRunner], ExperimentResult]] = {
    "offline": run_offline_experiment,
    "online": run_online_experiment,
    "emi": run_emi_experiment,
    "ftrfl": run_ftrfl_experiment,
    "drift": run_drift_experiment,
    "size": run_size_experiment,
}
"""The function for each value of an experiment file's `experiment` key."""


def reproduce(
    name: str | os.PathLike[str],
    data: Data = None,
    *,
    out: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    callback: Callable[[str], None] = lambda message: None,
) -> ExperimentResult:
    """Run one of the experiments, on the simulator unless `data` or `data.train` supplies a log.

    Args:
        name: `offline`, `online`, `emi`, `ftrfl`, `drift` or `size`, or the path of an experiment file.
        data: A data frame or paths, which replace `data.train`.
        out: The output directory for the tables and the plots.
        overrides: Values for keys of the experiment file, such as `rows`, or for config keys, such as `data.ad`.
        overwrite: Whether to replace this experiment's files in `out`.
        callback: Called with one line of text when each run finishes.

    Returns:
        The `caption`, the main `table`, the matplotlib figures in `plots` and further tables in `details`. A table maps
        each model's name to its estimates by measure.

    Raises:
        DlfmError: If the experiment or a setting is invalid, a run fails, or `out` already contains this experiment's
            files and `overwrite` is false, or one of those files is an input.
    """
    path_settings, frames = partition_inputs(data, None, None)
    config, is_simulated = load_experiment_config(name, {**(overrides or {}), **path_settings}, has_frame=bool(frames))
    if config.experiment_name not in EXPERIMENTS:
        raise DlfmError(f"experiment is '{config.experiment_name}'; expected one of {', '.join(EXPERIMENTS)}.")
    if out is not None:
        with translate_write_errors(Path(out)):
            Path(out).mkdir(parents=True, exist_ok=True)
        existing_paths = sorted(Path(out).glob(f"{config.experiment_name}[.-]*"))
        sections = [config.base, *(variant.settings for variant in config.variants)]
        check_not_input(existing_paths, [name, *(section.get(key) for section in sections for key in INPUT_PATH_KEYS)])
        if existing_paths and not overwrite:
            raise DlfmError(
                f"{out} already contains {existing_paths[0].name}. Choose another directory, or pass --overwrite."
            )
    run_experiment = EXPERIMENTS[config.experiment_name]
    result = run_experiment(ExperimentRunner(config, is_simulated, frames, callback))
    data_description = f"{config.simulated_row_count:,} simulated rows" if is_simulated else "the supplied log"
    caption = f"On {data_description}; ± is a 95% interval over seeds {config.seeds}. {result.caption}"
    result = result._replace(caption=caption)
    if out is not None:
        _write_result(result, config, Path(out))
    return result


def _write_result(result: ExperimentResult, config: ExperimentConfig, output_directory: Path) -> None:
    """Write the tables, plots and caption of `result`, and the `config` that repeats it, to `output_directory`."""
    name = config.experiment_name
    tables = {f"{name}.csv": result.table}
    tables |= {f"{name}-{detail_name}.csv": table for detail_name, table in result.details.items()}
    for file_name, table in tables.items():
        write_tables([convert_to_long_format(table, config.seeds)], output_directory / file_name)
    config_values = config.model_dump(by_alias=True, exclude_defaults=True)
    file_contents = {f"{name}-{plot_name}.svg": render_svg(figure) for plot_name, figure in result.plots.items()}
    file_contents[f"{name}.txt"] = f"{result.caption}\n".encode()
    file_contents[f"{name}.yaml"] = yaml.safe_dump(config_values, sort_keys=False, allow_unicode=True).encode()
    for file_name, content in file_contents.items():
        with replace_atomically(output_directory / file_name) as temporary_path:
            temporary_path.write_bytes(content)
