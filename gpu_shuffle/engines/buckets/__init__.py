"""The engine for data larger than memory."""
