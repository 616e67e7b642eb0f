"""Small models and batches for the tests of the pure functions."""

from contextlib import contextmanager
from functools import partial

import jax
import numpy as np

from dlfm_jax import core, models, optim
from dlfm_jax.layout import Role, searchable_layout
from dlfm_jax.storage.inference_model import InferenceModel
from dlfm_jax.storage.packing import pack

import reference

KINDS = ["offset", "ffm", "fm"]
SIZES = (5, 3, 4, 6, 4)
AD_FIELDS = (1, 3)
SINGLE_VALUED = (0, 1, 2, 3, 4)
"""The `Batch.fields` of a batch with one token for each field."""
MULTI_VALUED = (0, 0, 0, 1, 2, 3, 3, 4)
"""The `Batch.fields` of a batch in which fields 0 and 3 have several tokens."""
OPTIMIZER_SETTINGS = {
    "adagrad": {"learning_rate": 0.1, "initial_accumulator": 0.2},
    "offset_adagrad": {"learning_rate": 0.1, "alpha": 0.7, "beta": 0.6},
    "ftrl": {"learning_rate": 0.5, "beta": 0.3, "l1": 0.02, "l2": 0.1},
    "sgd": {"learning_rate": 0.02},
}
L2 = 0.05


def create_structure(kind, sizes=SIZES):
    if kind == "offset":
        return models.offset.structure(sizes, AD_FIELDS, k_single=1, k_pair=2)
    if kind == "lr":
        return models.lr.structure(sizes)
    return models.BUILTIN_MODELS[kind].structure(sizes, 2)


def create_algorithm(kind, optimizer="adagrad"):
    return core.Algorithm(models.BUILTIN_MODELS[kind].forward, optim.OPTIMIZERS[optimizer])


def create_hyperparameters(optimizer="adagrad", noise=0.1, seed=0):
    settings = OPTIMIZER_SETTINGS[optimizer]
    factors = core.Group(settings, L2, mean=0.1, spread=0.3, noise=noise)
    return core.Hyperparameters(settings, core.Group(settings, L2), factors, seed)


def create_batch(row_count, fields=SINGLE_VALUED, seed=0):
    """Return a random batch. Unless `fields` is `SINGLE_VALUED`, it has padding, token values and row weights."""
    rng = np.random.default_rng(seed)
    is_single_valued = fields == SINGLE_VALUED
    ids = rng.integers(0, np.array(SIZES)[list(fields)], (row_count, len(fields)), np.int32)
    values = rng.choice([1.0] if is_single_valued else [0.0, 1.0, 0.5, -1.5], ids.shape).astype(np.float32)
    weights = rng.choice([1.0] if is_single_valued else [1.0, 0.25, 2.0], row_count).astype(np.float32)
    labels = rng.integers(0, 2, row_count).astype(np.float32)
    return core.Batch(ids, values, labels, weights, fields)


def randomize_weights(state, seed=0):
    """Return `state` with random table weights, none of which is stale, and a nonzero bias."""
    rng = np.random.default_rng(seed)
    tables = {
        table_name: table.replace(
            weights=rng.normal(0, 0.4, table.weights.shape).astype(np.float32),
            row_versions=np.full(table.row_versions.shape, max(state.layout.next_serial, 1), np.int32),
        )
        for table_name, table in state.tables.items()
    }
    return jax.device_put(state.replace(tables=tables, bias=np.float32(-0.3)))


def create_trained_state(kind, create_layout=searchable_layout, optimizer="adagrad", batch_count=4):
    algorithm = create_algorithm(kind, optimizer)
    hyper = create_hyperparameters(optimizer)
    state = core.init(algorithm, hyper, create_layout(create_structure(kind)))
    for seed in range(batch_count):
        state, _ = core.step(algorithm, hyper, state, create_batch(16, MULTI_VALUED, seed))
    return state


def find_slots(state, role):
    return np.flatnonzero(np.asarray(state.layout.role) == role).tolist()


def apply_move(kind, state, move, *arguments):
    """Return a copy of `state` with the layout `move(layout, *arguments)`. The buffers of `state` are not donated."""
    layout = move(jax.device_get(state.layout), *arguments)
    state_copy = jax.tree.map(jax.numpy.copy, state)
    return core.apply_layout(create_algorithm(kind), create_hyperparameters(), state_copy, layout)


def to_reference_rows(batch):
    """Return each row of `batch` as a list of (field, value, x) tokens, without padding."""
    return [
        [(field, int(value), float(x)) for field, value, x in zip(batch.fields, ids, values, strict=True) if x]
        for ids, values in zip(batch.ids, batch.values, strict=True)
    ]


def to_reference_model(kind, state):
    """Return the logit function and the weights of the live entries of `state`, in the format of `reference`."""
    arrays = pack(state)
    structure = state.layout.structure
    field_count = len(structure.sizes)
    blocks = [structure.blocks[block] for block in arrays["entries/block"]]
    live_entries = np.flatnonzero(arrays["entries/role"] == Role.LIVE).tolist()
    weights = {"bias": float(arrays["bias/weights"])}
    for field in range(field_count):
        column_entries = [None, *(entry for entry, block in enumerate(blocks) if field in block + structure.shared)]
        for value, vector in enumerate(arrays[f"fields/{field}/weights"]):
            for entry, weight in zip(column_entries, vector, strict=True):
                if entry is None:
                    weights[field, value, None] = float(weight)
                elif entry in live_entries:
                    weights[field, value, live_entries.index(entry)] = float(weight)
    entry_blocks = [blocks[entry] for entry in live_entries]
    logit_function = reference.LOGIT_FUNCTIONS[kind]
    return partial(logit_function, entry_blocks=entry_blocks, field_count=field_count, ad_fields=AD_FIELDS), weights


@contextmanager
def record_compilations():
    """Yield a list to which one event is appended for each XLA compilation inside the `with` block."""
    events = []
    is_recording = True

    def record_event(event, duration, **_):
        if is_recording and event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield events
    is_recording = False


def count_live_weights(state):
    """Return `count_nonzero_parameters` for `state`, with every stored weight set to 1."""
    arrays = {key: np.ones_like(array) if key.endswith("/weights") else array for key, array in pack(state).items()}
    return InferenceModel.from_arrays(None, (), {}, state.layout.used, arrays).count_nonzero_parameters()
