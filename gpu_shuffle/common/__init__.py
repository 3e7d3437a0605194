"""Helpers that know nothing of sources, columns, orders or engines."""
