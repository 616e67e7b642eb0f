from . import (
    compression,
    config,
    core,
    data,
    experiments,
    inference,
    kernels,
    layout,
    models,
    optim,
    report,
    search,
    serving,
    storage,
    training,
)
from .config import Config, load_config, register_model, register_strategy
from .data import Marketplace, simulate
from .errors import DlfmError
from .experiments.estimator import DLFMClassifier
from .experiments.papers import reproduce
from .experiments.sweeps import sweep
from .inference import evaluate, inspect, predict, predict_file, predict_table
from .report import write_report
from .serving import Ranker, auction, export, rank_file
from .storage import Run, TrainedModel, load_model, save_model
from .training import demo, train

__all__ = [
    "Config",
    "DLFMClassifier",
    "DlfmError",
    "Marketplace",
    "Ranker",
    "Run",
    "TrainedModel",
    "auction",
    "compression",
    "config",
    "core",
    "data",
    "demo",
    "evaluate",
    "experiments",
    "export",
    "inference",
    "inspect",
    "kernels",
    "layout",
    "load_config",
    "load_model",
    "models",
    "optim",
    "predict",
    "predict_file",
    "predict_table",
    "rank_file",
    "register_model",
    "register_strategy",
    "report",
    "reproduce",
    "save_model",
    "search",
    "serving",
    "simulate",
    "storage",
    "sweep",
    "train",
    "training",
    "write_report",
]
