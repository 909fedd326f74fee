"""Runs: training one, its folder, and adding events to it."""
