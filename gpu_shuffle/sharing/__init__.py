"""Files that have no name, which the ranks of a machine fill together with no collective and no coordinator."""
