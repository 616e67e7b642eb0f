"""The scikit-learn classifier."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Float64, Int8, Shaped
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from dlfm_jax.config import DEFAULT_CYCLE_COUNT, DataConfig, ensure_list, flatten_settings, load_config
from dlfm_jax.core import to_host
from dlfm_jax.data.cells import TEXT
from dlfm_jax.data.column_roles import list_configured_columns
from dlfm_jax.data.formats.frames import convert_to_table, normalize_table
from dlfm_jax.errors import DlfmError
from dlfm_jax.inference import predict
from dlfm_jax.storage import TrainedModel
from dlfm_jax.training import Callback, log_warnings, train

try:
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.utils import Tags, check_consistent_length, check_random_state, column_or_1d
    from sklearn.utils.multiclass import check_classification_targets, type_of_target
    from sklearn.utils.validation import check_array, check_is_fitted, validate_data
except ImportError as error:
    raise ImportError("DLFMClassifier needs scikit-learn. Install it with: pip install scikit-learn") from error

type Columns = Sequence[str | int] | str | int | None
"""One or more columns of `X`, each by name or by index."""

_LABEL_COLUMN = "(label)"
_WEIGHT_COLUMN = "(weight)"
_SPARSE_FEATURES_COLUMN = "features"
_MIN_CYCLE_ROWS = 2048
_MIN_ROWS_PER_BUCKET = 25
"""One pass underfits a bucket with fewer rows, so `fit` lowers `data.buckets` for a small table."""


class DLFMClassifier(ClassifierMixin, BaseEstimator):
    """A scikit-learn binary classifier that treats each column as a field.

    String and integer columns are categorical, and columns with fractional values are bucketed. A sparse matrix is one
    field of weighted features, for FM or LR. Each parameter sets a config key; None selects that key's default.

    Args:
        kind: The model, `model.kind`. The default for a single dense column is `lr`.
        k: The initial length of each block, `model.k`.
        ad_fields: The columns that describe the ad, `data.ad`. All column parameters take names or indices.
        budget: The model's size as a fraction of the uniform model's, `search.budget`.
        strategy: The search strategy, `search.strategy`.
        optimizer: The optimizer, `optimizer.name`.
        learning_rate: The learning rate, `optimizer.learning_rate`. By default, it is selected from the data.
        l1: The L1 penalty, `optimizer.l1`.
        l2: The L2 penalty, `optimizer.l2`.
        batch_size: The number of rows in each update, `train.batch_size`.
        epochs: The maximum number of passes in `fit`, `train.epochs`. `partial_fit` always makes one pass.
        shuffle: Whether to shuffle the rows, `train.shuffle`. Pass False for a log in time order.
        categorical: The columns to treat as categories, `data.categorical`.
        numeric: The columns to bucket, `data.numeric`.
        multi: The columns with several values in each cell, `data.multi`.
        config: Any other config settings. They take precedence over the parameters above.
        random_state: The value of `train.seed`, or a generator to draw it from.

    Attributes:
        classes_: The two class labels in sorted order. The second is the positive class, a click.
        model_: The `TrainedModel`, for `save_model`, `export`, `inspect` and `Ranker`.
        summary_: The `Run.summary` of the latest `fit` or `partial_fit`.
        history_: The `Run.history` of the latest `fit` or `partial_fit`.
    """

    def __init__(
        self,
        kind: str | None = None,
        k: int = 4,
        ad_fields: Columns = None,
        *,
        budget: float = 1.0,
        strategy: str | None = None,
        optimizer: str = "adagrad",
        learning_rate: float | None = None,
        l1: float | None = None,
        l2: float | None = None,
        batch_size: int | None = None,
        epochs: int | None = None,
        shuffle: bool = True,
        categorical: Columns = None,
        numeric: Columns = None,
        multi: Columns = None,
        config: Mapping[str, Any] | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.kind = kind
        self.k = k
        self.ad_fields = ad_fields
        self.budget = budget
        self.strategy = strategy
        self.optimizer = optimizer
        self.learning_rate = learning_rate
        self.l1 = l1
        self.l2 = l2
        self.batch_size = batch_size
        self.epochs = epochs
        self.shuffle = shuffle
        self.categorical = categorical
        self.numeric = numeric
        self.multi = multi
        self.config = config
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        tags.input_tags.string = True
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def fit(
        self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None, callback: Callback = log_warnings
    ) -> Self:
        """Train a new model, discarding any previous one.

        Args:
            X: A data frame, array or sparse matrix of shape (rows, columns).
            y: The labels, of shape (rows,), with exactly two classes. The greater class is the positive one.
            sample_weight: The row weights, of shape (rows,).
            callback: Called with each training event.

        Returns:
            This classifier.

        Raises:
            DlfmError: If a parameter, the labels or the weights are invalid.
        """
        self.__dict__.pop("model_", None)
        row_count = np.size(np.asarray(y))
        bucket_count = min(max(row_count // _MIN_ROWS_PER_BUCKET, 2), DataConfig().buckets)
        return self._train_model(X, y, None, sample_weight, {"data.buckets": bucket_count}, callback)

    def partial_fit(
        self,
        X: Any,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        callback: Callback = log_warnings,
    ) -> Self:
        """Train for one pass, starting from the current model if there is one.

        Args:
            X: A data frame, array or sparse matrix of shape (rows, columns).
            y: The labels, of shape (rows,).
            classes: The two class labels. The first call needs them unless `y` contains both.
            sample_weight: The row weights, of shape (rows,).
            callback: Called with each training event.

        Returns:
            This classifier.

        Raises:
            DlfmError: If a parameter, the labels or the weights are invalid, or the classes differ from `classes_`.
        """
        row_count = np.size(np.asarray(y))
        cycle_rows = max(row_count // DEFAULT_CYCLE_COUNT, _MIN_CYCLE_ROWS)
        call_settings = {"train.epochs": 1, "search.cycle": cycle_rows}
        return self._train_model(X, y, classes, sample_weight, call_settings, callback)

    def predict_proba(self, X: Any) -> Float64[np.ndarray, "rows 2"]:
        """Predict class probabilities.

        Args:
            X: The features, of shape (rows, columns), with the same columns as in training.

        Returns:
            The probability of each of `classes_` for each row.

        Raises:
            NotFittedError: If the classifier has not been trained.
        """
        check_is_fitted(self)
        click_probabilities = predict(self.model_, self._convert_features(X, reset=False))
        return np.column_stack([1 - click_probabilities, click_probabilities])

    def decision_function(self, X: Any) -> Float64[np.ndarray, " rows"]:
        """Predict logits.

        Args:
            X: The features, of shape (rows, columns), with the same columns as in training.

        Returns:
            The log-odds of the positive class for each row.

        Raises:
            NotFittedError: If the classifier has not been trained.
        """
        log_probabilities = np.log(self.predict_proba(X))
        return log_probabilities[:, 1] - log_probabilities[:, 0]

    def predict(self, X: Any) -> Shaped[np.ndarray, " rows"]:
        """Predict class labels.

        Args:
            X: The features, of shape (rows, columns), with the same columns as in training.

        Returns:
            The more probable of `classes_` for each row.

        Raises:
            NotFittedError: If the classifier has not been trained.
        """
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]

    def _train_model(
        self, X: Any, y: Any, classes: Any, sample_weight: Any, call_settings: dict[str, int], callback: Callback
    ) -> Self:
        """Train on `X` and `y`, from `model_` if it exists. `call_settings` override all parameters except `config`."""
        initial_model = self.model_ if hasattr(self, "model_") else None
        table = self._convert_features(X, reset=initial_model is None)
        settings = self._build_settings(table, initial_model) | call_settings | flatten_settings(self.config or {})
        labels = self._encode_labels(y, classes, reset=initial_model is None)
        check_consistent_length(np.zeros(len(table)), labels, sample_weight)
        table = table.append_column(_LABEL_COLUMN, pa.array(labels))
        settings["data.label"] = _LABEL_COLUMN
        if sample_weight is not None:
            weights = check_array(sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
            if weights.ndim != 1:
                raise DlfmError(f"sample_weight has shape {weights.shape}; expected ({len(table)},).")
            if not weights.any():
                raise DlfmError("sample_weight is zero for every row; expected at least one non-zero weight.")
            table = table.append_column(_WEIGHT_COLUMN, pa.array(weights))
            settings["data.weight"] = _WEIGHT_COLUMN
        elif initial_model is not None and initial_model.config.data.weight == _WEIGHT_COLUMN:
            # The run inherits `data.weight` from the initial model, so the column must exist.
            table = table.append_column(_WEIGHT_COLUMN, pa.array(np.ones(len(table))))
        run = train(settings, table, init_from=initial_model, callback=callback)
        self.model_: TrainedModel = run.model.with_state(to_host(run.model.state))
        self.summary_ = run.summary
        self.history_ = run.history
        return self

    def _encode_labels(self, y: Any, classes: Any, *, reset: bool) -> Int8[np.ndarray, " rows"]:
        """Validate `y` and `classes`, set `classes_`, and return `y` as 0 and 1. Only `reset` allows new classes."""
        if y is None:
            raise DlfmError("DLFMClassifier requires y to be passed, but the target y is None.")
        y = column_or_1d(check_array(y, ensure_2d=False, dtype=None, input_name="y"), warn=True)
        check_classification_targets(y)
        if classes is not None:
            classes = np.unique(classes)
        elif reset:
            classes = np.unique(y)
        else:
            classes = self.classes_
        if len(classes) > 2:
            raise DlfmError(
                f"Only binary classification is supported. The type of the target is {type_of_target(classes)}."
            )
        if len(classes) < 2:
            raise DlfmError("y has one class, and training needs two. To partial_fit, pass both as classes.")
        if not np.isin(y, classes).all():
            raise DlfmError(f"y has the classes {np.unique(y)}; expected only {classes}.")
        if not (reset or np.array_equal(classes, self.classes_)):
            raise DlfmError(f"classes is {classes}; expected {self.classes_}, as in the previous call.")
        self.classes_: NDArray = classes
        return (y == classes[1]).astype(np.int8)

    def _convert_features(self, X: Any, *, reset: bool) -> pa.Table:
        """Validate `X` and convert it to a table, naming unnamed columns by index. `reset` records its columns."""
        is_non_empty_frame = hasattr(X, "columns") and all(X.shape)
        if not is_non_empty_frame:
            X = check_array(X, accept_sparse="csr", dtype=None, ensure_all_finite=False)
        validate_data(self, X, reset=reset, skip_check_array=True)
        if reset:
            self._has_sparse_features = sparse.issparse(X)
        if self._has_sparse_features:
            return pa.table({_SPARSE_FEATURES_COLUMN: _convert_to_token_lists(sparse.csr_array(X, dtype=np.float64))})
        table = normalize_table(convert_to_table(X.toarray() if sparse.issparse(X) else X))
        column_indices = range(self.n_features_in_)
        column_names = self.feature_names_in_ if hasattr(self, "feature_names_in_") else column_indices
        return table.select(column_indices).rename_columns([str(name).strip() for name in column_names])

    def _build_settings(self, table: pa.Table, initial_model: TrainedModel | None) -> dict[str, Any]:
        """Map the parameters to config keys. Numeric columns come from `initial_model`, or else from `table`."""
        seed = self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(self.random_state).randint(1 << 31)
        parameter_settings = {
            "model.kind": self.kind,
            "model.k": self.k,
            "search.budget": self.budget,
            "search.strategy": self.strategy,
            "optimizer.name": self.optimizer,
            "optimizer.learning_rate": self.learning_rate,
            "optimizer.l1": self.l1,
            "optimizer.l2": self.l2,
            "train.batch_size": self.batch_size,
            "train.epochs": self.epochs,
            "train.shuffle": self.shuffle,
            "data.ad": _resolve_column_names(table, self.ad_fields),
            "data.categorical": _resolve_column_names(table, self.categorical),
            "data.numeric": _resolve_column_names(table, self.numeric),
            "data.multi": _resolve_column_names(table, self.multi),
        }
        settings: dict[str, Any] = {key: value for key, value in parameter_settings.items() if value is not None}
        if initial_model is not None:  # A batch may have any class ratio, which says nothing about down-sampling.
            settings["data.negative_rate"] = initial_model.config.data.negative_rate
        if self._has_sparse_features:
            settings["data.weighted"] = [_SPARSE_FEATURES_COLUMN]
        elif initial_model is not None:
            settings["data.numeric"] = initial_model.config.data.numeric
        else:
            # `data.ad` and `data.user` assign a side but no type, so their columns still need type inference.
            user_settings = settings | flatten_settings(self.config or {})
            data_config = load_config(user_settings, ["data.ad=null", "data.user=null"]).data
            untyped_columns = [name for name in table.column_names if name not in list_configured_columns(data_config)]
            settings["data.numeric"] += [name for name in untyped_columns if _has_fractional_values(table[name])]
            has_roles = any(user_settings.get(f"data.{key}") for key in ("user", "ignore", "linear_only"))
            if not (has_roles or hasattr(self, "feature_names_in_")):  # Every column of an array is a chosen feature.
                ad_fields = load_config(user_settings).data.ad
                other_roles = {data_config.time, data_config.section, data_config.impressions, *ad_fields}
                settings["data.user"] = [name for name in table.column_names if name not in other_roles]
        return settings | {"train.seed": seed}


def _resolve_column_names(table: pa.Table, columns: Columns) -> list[str]:
    """Return the names of `columns`, each of which is a name or an index into `table`."""
    if columns is None:
        return []
    names = []
    for column in ensure_list(np.array(columns, object).tolist()):
        if isinstance(column, str):
            names.append(column)
        elif -table.num_columns <= column < table.num_columns:
            names.append(table.column_names[column])
        else:
            raise DlfmError(f"There is no column at position {column}: X has {table.num_columns}.")
    return names


def _has_fractional_values(column: pa.ChunkedArray) -> bool:
    """Return whether `column` contains a finite number that is not an integer."""
    if not pa.types.is_floating(column.type):
        return False
    values = column.to_numpy()
    return bool((values[np.isfinite(values)] % 1).any())


def _convert_to_token_lists(matrix: sparse.csr_array) -> pa.Array:
    """Return each row of `matrix` as a list of `column:value` strings, one for each stored element."""
    column_indices = pa.array(matrix.indices).cast(TEXT)
    values = pa.array(matrix.data).cast(TEXT)
    tokens = pc.binary_join_element_wise(column_indices, values, pa.scalar(":", TEXT))
    return pa.LargeListArray.from_arrays(matrix.indptr, tokens)
