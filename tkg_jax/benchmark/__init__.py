"""Measuring how fast a model trains and ranks."""
