"""The formats that a run's data come in."""
