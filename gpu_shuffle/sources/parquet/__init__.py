"""Parquet files, decoded by pyarrow or on the device."""
