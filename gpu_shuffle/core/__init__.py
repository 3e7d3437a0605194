"""The loader without torch: epochs, state, and the way from an engine's rounds to batches."""
