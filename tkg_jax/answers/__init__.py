"""Queries by name, their best answers, and the evidence for those."""
