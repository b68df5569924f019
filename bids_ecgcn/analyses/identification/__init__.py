"""Telling whose scan a clip is from."""
