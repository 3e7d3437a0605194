"""The loader without torch: epochs, state, and the way from an engine's buckets to batches."""
