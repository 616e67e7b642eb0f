"""The `dlfm` command."""

from dlfm_jax.cli.main import app

__all__ = ["app"]
