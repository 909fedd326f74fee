"""Models that answer from the facts before a query."""
