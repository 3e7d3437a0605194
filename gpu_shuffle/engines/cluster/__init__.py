"""The engine that spreads the packed rows over a Dask cluster."""
