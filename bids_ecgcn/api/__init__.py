"""The Python estimators and functions, over arrays in memory."""
