"""Models that tell whose scan a clip is from."""
