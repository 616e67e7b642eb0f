"""Prediction, evaluation and inspection of a trained model. A model that the CPU kernel supports needs no JAX."""

__lazy_modules__ = ["dlfm_jax.inference.prediction"]

from dlfm_jax.inference.inspection import inspect
from dlfm_jax.inference.prediction import evaluate, predict, predict_file, predict_table

__all__ = ["evaluate", "inspect", "predict", "predict_file", "predict_table"]
