"""Scoring models that give time a place in the score."""
