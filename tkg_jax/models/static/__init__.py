"""Scoring models that ignore time."""
