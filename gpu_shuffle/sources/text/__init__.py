"""CSV and plain text, streamed."""
