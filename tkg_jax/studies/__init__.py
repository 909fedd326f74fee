"""Work over many runs: searching for settings, and comparing results."""
