"""The kernel that makes matrices of token rows."""

from collections.abc import Sequence

from gpu_shuffle.backends.cuda.jit import launch
from gpu_shuffle.backends.cuda.lists import tile_threads
from gpu_shuffle.rows import Array
from gpu_shuffle.rows.tokens import Part, mark_bits


def token_matrices(words: Array, starts: Array, parts: Sequence[Part], matrices: Array) -> None:
    _, rows, length = matrices.shape
    for index, part in enumerate(parts):
        shape = rows, length, mark_bits(length)
        launch("token_matrix", rows * tile_threads(length), words, starts, *shape, part, matrices[index])
