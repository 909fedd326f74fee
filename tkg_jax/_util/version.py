"""The library's version, which each run records."""

__version__ = "0.4.0"
