"""The views of the history that several forecasters share."""
