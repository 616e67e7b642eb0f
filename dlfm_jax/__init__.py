"""Dynamic Length Factorization Machines in JAX.

`__init__.pyi` lists the public names. Each is imported on first use, so that `dlfm_jax.core`, `models`, `optim` and
`search` load no data-frame, config or command-line library.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
