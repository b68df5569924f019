"""The torch networks and their training."""
