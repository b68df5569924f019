"""Folds, metrics, statistical tests and sensitivity analysis."""
