"""The classes of ray_shuffling_data_loader."""
