"""Reading files by their descriptors, which threads and forks can do at once."""

import os


def read_into(descriptor: int, target: memoryview, offset: int, where: object) -> None:
    """Fill `target`, though one read gives 2 GB at most. `where` is the file's folder, for a message."""
    done = 0
    while done < len(target):
        count = os.preadv(descriptor, [target[done:]], offset + done)
        if not count:
            raise OSError(f"A file in {where} was cut short while in use. Make the loader again.")
        done += count
