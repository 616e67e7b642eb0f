"""The papers' experiments, and two additional ones. Each maps an `ExperimentRunner` to an `ExperimentResult`."""

from dlfm_jax.experiments.papers.reproduction import EXPERIMENTS, reproduce

__all__ = ["EXPERIMENTS", "reproduce"]
