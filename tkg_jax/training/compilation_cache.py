"""Keeping compiled programs between processes."""

import jax
import platformdirs


def use_compilation_cache() -> None:
    """Turn JAX's persistent cache on, in the user's cache folder unless it has been given another."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(platformdirs.user_cache_path("tkg-jax") / "compiled"))
