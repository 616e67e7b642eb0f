"""Element-wise optax transforms. Their hyperparameters may be traced, and may be arrays that broadcast."""

from dlfm_jax.optim.transforms import (
    OPTIMIZERS,
    AdagradState,
    FtrlState,
    OffsetAdagradState,
    adagrad,
    ftrl,
    offset_adagrad,
    sgd,
)

__all__ = ["OPTIMIZERS", "AdagradState", "FtrlState", "OffsetAdagradState", "adagrad", "ftrl", "offset_adagrad", "sgd"]
