"""What to read: files and frames, opened as a `Scan` of parts with known row counts."""
