"""Which positions of a sequence a context-parallel rank holds."""

import torch


def zigzag_positions(length: int, cp_size: int, cp_rank: int) -> torch.Tensor:
    """The sequence is cut into 2 * cp_size chunks; rank r holds the r-th from the front and the r-th from the back."""
    positions = torch.arange(length)
    if cp_size == 1:
        return positions
    if length % (2 * cp_size):
        raise ValueError(
            f"Context parallelism over {cp_size} ranks needs lengths in multiples of {2 * cp_size}: {length}"
        )
    return positions.view(2 * cp_size, length // (2 * cp_size))[[cp_rank, -1 - cp_rank]].flatten()
