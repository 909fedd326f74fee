"""A file per scoring model."""
