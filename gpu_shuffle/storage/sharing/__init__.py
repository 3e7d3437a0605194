"""How the ranks of a machine work together on files that have no name, with no collective and no coordinator."""
