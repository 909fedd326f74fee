"""Recurrency, and the sequence models."""
