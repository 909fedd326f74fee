"""Keeping compiled programs between processes."""

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache


def use_compilation_cache() -> None:
    """Turn JAX's persistent cache on, in the user's cache folder unless it has been given another."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(platformdirs.user_cache_path("tkg-jax") / "compiled"))


def avoid_cache_among_hosts() -> None:
    """Under jax 0.12 on CPUs, hosts deadlock in a step that came from the cache, as it does on resuming."""
    if jax.process_count() > 1:
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
