"""Packed rows on the host and on disk: spill space, shelves of blocks, and the cache."""
