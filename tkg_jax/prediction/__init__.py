"""Queries by name, answers by name, and the probabilities of events."""
