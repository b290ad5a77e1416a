"""How many tokens' logits exist at a time."""

from typing import Final

# Each chunk reads and writes the weight's f32 gradient, whatever its size. The products' time grows
# with its rows, so this many hide that traffic.
_ROWS: Final = 4096
# The tiles of the matrix products divide this.
_TILE_ROWS: Final = 256


def rows_per_chunk(tokens: int, width: int, sums_dweight: bool) -> int:
    """For 16-bit logits, a row of them takes as much memory as a column of the weight."""
    # One chunk needs no f32 sum beside the weight's gradient, and may use that memory for logits.
    if tokens <= _ROWS + (width if sums_dweight else 0):
        return max(tokens, 1)
    # Chunks of one size leave no small last one.
    chunks = -(-tokens // _ROWS)
    return -(-tokens // (chunks * _TILE_ROWS)) * _TILE_ROWS
