"""What the library does for every `Forecaster`: its batches and its scoring."""
