"""Completing missing facts: scoring models, and how they are trained."""
