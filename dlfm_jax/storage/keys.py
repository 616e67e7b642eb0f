"""The stored keys, which docs/model-file.md describes.

These strings are the file format: changing one requires a new format version. A constant is named after the Python
attribute that it stores, which may differ from the key. `data.fields.serialization` has the keys of the encoder,
`compression` the suffixes of encoded matrices, and `training.checkpoints` the keys of the loop state.
"""

from dataclasses import dataclass

CURRENT_VERSION = 2
"""The format version of models, exports, checkpoints and `request.json`."""

METADATA = "dlfm"
"""The safetensors metadata key whose value is the JSON header."""

# Every JSON header, and request.json.
CHECKSUM = "checksum"
FORMAT_VERSION = "format_version"

# The JSON header of a model file. An export has the first two, and EXPORT_DTYPE.
FIELDS = "fields"
CONFIG = "config"
TUNED_SETTINGS = "tuned"
EXPLICIT_KEYS = "chosen"
WEIGHT_UNIT = "weight_unit"
LAST_DECAY_TIME = "clock"
EXPORT_DTYPE = "dtype"

# The tensors of a model file. An export has the three kinds of weights, and EXPORT_BLOCK_LENGTHS.
ENTRY_BLOCK = "entries/block"
ENTRY_ROLE = "entries/role"
ENTRY_SERIAL = "entries/serial"
ENTRY_GRADIENT_SCALE = "entries/pace"
NEXT_SERIAL = "entries/planted"
FIELD_WEIGHTS = "fields/{field}/weights"
FIELD_ROW_VERSIONS = "fields/{field}/stamps"
FIELD_OPTIMIZER_STATE = "fields/{field}/optimizer/{index}"
BIAS_WEIGHTS = "bias/weights"
BIAS_OPTIMIZER_STATE = "bias/optimizer/{index}"
COUPLING_WEIGHTS = "coupling/weights"
COUPLING_OPTIMIZER_STATE = "coupling/optimizer/{index}"
EXPORT_BLOCK_LENGTHS = "blocks/lengths"

# The tensors that model files and checkpoints have in common.
EVIDENCE_BENEFIT = "evidence/benefit"
EVIDENCE_SQUARE = "evidence/square"
EVIDENCE_WEIGHT = "evidence/weight"
EVIDENCE_AGE = "evidence/age"

# A checkpoint's progress.safetensors: the header keys besides FIELDS, and a tensor.
CHECKPOINT_MODEL_NAMES = "models"
CHECKPOINT_MODEL_CHECKSUMS = "checksums"
CHECKPOINT_SEGMENT_CHECKSUMS = "predictions"
CHECKPOINT_REQUEST = "request"
CHECKPOINT_PROGRESS = "progress"
PROGRESS_PREDICTION_COUNT = "recorded"
"""The key in the JSON of CHECKPOINT_PROGRESS that gives the length of the prediction log."""

# The JSON header of a model in a checkpoint, besides CONFIG to LAST_DECAY_TIME.
CHECKPOINT_STRUCTURE = "structure"
CHECKPOINT_WIDTH = "width"
CHECKPOINT_SEARCHABLE = "searchable"
CHECKPOINT_SCALES_GRADIENTS = "scales_gradients"

# The JSON object under CHECKPOINT_STRUCTURE.
STRUCTURE_SIZES = "sizes"
STRUCTURE_BLOCKS = "blocks"
STRUCTURE_LENGTHS = "lengths"
STRUCTURE_SHARED = "shared"
STRUCTURE_LINEAR = "linear"
STRUCTURE_BIAS = "bias"
STRUCTURE_LINEAR_ONLY = "linear_only"
STRUCTURE_COUPLING = "coupling"

# The tensors of a model in a checkpoint. {table} is `private`, `shared` or `linear`.
LAYOUT_ROLE = "layout/role"
LAYOUT_BLOCK = "layout/block"
LAYOUT_COLUMNS = "layout/columns"
LAYOUT_SERIAL = "layout/serial"
LAYOUT_GRADIENT_SCALE = "layout/pace"
LAYOUT_NEXT_SERIAL = "layout/planted"
LAYOUT_SPARE_ROWS = "layout/spare"
TABLE_WEIGHTS = "tables/{table}/weights"
TABLE_ROW_VERSIONS = "tables/{table}/stamps"
TABLE_OPTIMIZER_STATE = "tables/{table}/optimizer/{name}"
TABLE_SCRATCH = "tables/{table}/scratch"
CHECKPOINT_BIAS = "bias"
CHECKPOINT_BIAS_OPTIMIZER_STATE = "bias_optimizer/{name}"
CHECKPOINT_COUPLING_WEIGHTS = "coupling/weights"
CHECKPOINT_COUPLING_OPTIMIZER_STATE = "coupling/optimizer/{name}"

# request.json.
REQUEST_SETTINGS = "settings"
REQUEST_WORKING_DIRECTORY = "directory"
REQUEST_DATA_DIGESTS = "digests"
REQUEST_INITIAL_VERSION = "initial_version"
REQUEST_INITIAL_MODEL_CHECKSUM = "initial_model"
REQUEST_OUTPUT_CHECKSUMS = "outputs"

PCTR_COLUMN = "pctr"
"""The column of click probabilities in progressive.csv and in the output of `predict`."""


@dataclass(frozen=True)
class AccumulatorKey:
    """The last component of the stored key of one array of an optimizer's state.

    Attributes:
        index: The component in a model file: `{index}` in the templates above.
        name: The component in a checkpoint: `{name}` in the templates above.
    """

    index: int
    name: str


ADAGRAD_SQUARES = AccumulatorKey(0, "squares")
OFFSET_ADAGRAD_MAGNITUDES = AccumulatorKey(0, "magnitudes")
FTRL_Z = AccumulatorKey(0, "z")
FTRL_N = AccumulatorKey(1, "n")


def is_inference_key(key: str) -> bool:
    """Select the tensors of a model file that prediction needs.

    Args:
        key: The key of a tensor.

    Returns:
        False for optimizer state, row versions and evidence, and True for every other tensor.
    """
    return not ("/optimizer/" in key or key.endswith("/stamps") or key.startswith("evidence/"))
