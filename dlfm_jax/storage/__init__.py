"""Trained models and their files: model files, exports, checkpoints and run directories."""

__lazy_modules__ = [
    "dlfm_jax.storage.model_file",
    "dlfm_jax.storage.run",
    "dlfm_jax.storage.trained_model",
]

from dlfm_jax.storage.model_file import ModelSource, load_model, save_model
from dlfm_jax.storage.run import Run
from dlfm_jax.storage.trained_model import TrainedModel

__all__ = ["ModelSource", "Run", "TrainedModel", "load_model", "save_model"]
