"""`python -m dlfm_jax` is the `dlfm` command."""

from dlfm_jax.cli.main import run_program

run_program()
