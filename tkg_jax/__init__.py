"""Forecasting and completion on temporal knowledge graphs."""

import lazy_loader

from tkg_jax._util.version import __version__ as __version__

# The names in `__init__.pyi` are imported on first use, so that `--help` and the data tools do not wait for JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
