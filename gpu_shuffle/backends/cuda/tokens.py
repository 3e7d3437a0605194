"""The kernel that makes matrices of token rows."""

from gpu_shuffle.backends.cuda.jit import launch
from gpu_shuffle.backends.cuda.lists import tile_threads
from gpu_shuffle.rows import Array
from gpu_shuffle.rows.tokens import Part, mark_bits


def token_matrix(words: Array, starts: Array, part: Part, matrix: Array) -> None:
    rows, length = matrix.shape
    launch("token_matrix", rows * tile_threads(length), words, starts, rows, length, mark_bits(length), part, matrix)
