"""What to read: files and frames, opened as a `Scan` of fragments with known row counts."""
