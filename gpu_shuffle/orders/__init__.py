"""In which order rows come. Engines see an order only through its `Plan`."""
