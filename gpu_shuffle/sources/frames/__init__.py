"""DataFrames and tables, in this process or on a Dask cluster."""
