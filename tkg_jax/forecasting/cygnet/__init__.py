"""CyGNet: the paper's network, its pure step, and both as a `Forecaster`."""
