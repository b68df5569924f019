"""Each module times one piece of work beside its peer: `python -m benchmarks.NAME`."""
