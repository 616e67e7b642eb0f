"""The state of a run before its first epoch: its selected settings, and its initial or preliminary model.

Selection and FmFM's PCA use the labels of the first rows, so the run's own predictions for those rows would be
optimistic. A *preliminary model*, which has the default settings, trains on them first and supplies their progressive
predictions. The run then restarts from row 0.
"""

from dataclasses import replace

from dlfm_jax.config import Config, load_config
from dlfm_jax.data import PreparedData, Spool
from dlfm_jax.storage import TrainedModel
from dlfm_jax.training.checkpoints import LoopState
from dlfm_jax.training.devices import MeshAssignment
from dlfm_jax.training.events import Callback, Selected
from dlfm_jax.training.initialization import create_initial_model, create_warm_start_model, plan_initial_layout
from dlfm_jax.training.progressive import ProgressiveMetrics
from dlfm_jax.training.selection import Selection, limit_epochs, select_settings
from dlfm_jax.training.tasks import SearchState

_PCA_OVERRIDES = ["search.strategy=none", "search.max_parameters=null"]


def create_initial_state(
    prepared: PreparedData,
    source_model: TrainedModel | None,
    assignment: MeshAssignment,
    explicit_keys: tuple[str, ...],
    callback: Callback,
    *,
    allows_selection: bool = True,
) -> tuple[LoopState, ProgressiveMetrics]:
    """Select the settings of a run, and create its state.

    Args:
        prepared: The encoded rows, and the resolved config with the default settings.
        source_model: The model to warm-start from, if any. Its step sizes are kept.
        assignment: The backend and devices that hold the model.
        explicit_keys: The config keys that the user set.
        callback: Receives `Selecting` and `Selected`.
        allows_selection: False keeps the config of `prepared`, and trains all of its epochs.

    Returns:
        The loop state and the progressive metrics. The incumbent is the preliminary model if the run needs one.

    Raises:
        DlfmError: As `create_initial_model` and `create_warm_start_model` do.
    """
    model = None
    inheritance_record = None
    config, record = Selection(prepared.config)
    if source_model is not None:
        model, inheritance_record = create_warm_start_model(prepared, source_model, assignment, explicit_keys)
    elif allows_selection:
        plan_initial_layout(prepared, assignment)  # Fail before the candidates train.
        config, record = select_settings(prepared, assignment, explicit_keys, callback)
    needs_preliminary_model = model is None and (record is not None or needs_pca(config))
    if allows_selection and "train.epochs" in explicit_keys:
        epoch_limit = limit_epochs(replace(prepared, config=config), assignment, model, callback)
        record = record if epoch_limit is None else {**(record or {}), "epoch_limit": epoch_limit}
    if record is not None:
        callback(Selected(record))

    if needs_preliminary_model:
        overrides = ["train.epochs=1", *(_PCA_OVERRIDES if needs_pca(config) else [])]
        prepared = replace(prepared, config=load_config(prepared.config, overrides))
    if model is None:
        model = create_initial_model(prepared, assignment, explicit_keys)
        metrics = ProgressiveMetrics.for_new_model(Spool(), prepared.datasets["train"])
    else:
        metrics = ProgressiveMetrics(Spool())
    metrics.warnings += prepared.warnings
    final_config = config if needs_preliminary_model else None
    return LoopState(SearchState(model), inheritance_record, final_config, selection_record=record), metrics


def needs_pca(config: Config) -> bool:
    """Return whether `config` describes an FmFM model whose lengths are still to be chosen."""
    return config.model.kind == "fmfm" and config.model.lengths is None
