"""Where work runs: local threads and processes, or a Dask cluster."""
