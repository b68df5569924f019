"""Feature selection, the population graph and the classifiers."""
