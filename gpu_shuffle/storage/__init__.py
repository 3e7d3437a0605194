"""Packed rows at rest: loading them, and keeping them in memory, spill files or the cache. It knows no engine."""
