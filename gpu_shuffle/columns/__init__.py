"""What columns become. Each kind is one file, which binds, encodes, estimates and assembles itself."""
