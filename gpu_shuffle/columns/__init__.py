"""What columns become: specs, and the features that encode decoded values for packing."""
