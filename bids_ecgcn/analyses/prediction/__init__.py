"""Predicting a diagnosis or another outcome, in cross-validation."""
