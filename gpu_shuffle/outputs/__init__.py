"""A chunk becomes batches: of torch tensors, or DataFrames."""
