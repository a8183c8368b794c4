"""Array types, and the batch size that bounds the memory of an operation over the history."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

BoolArray = NDArray[np.bool_]
IntArray = NDArray[Any]  # of any width
FloatArray = NDArray[np.float64]

BATCH_SIZE = 250_000


def split_batches(row_count: int) -> list[slice]:
    return [slice(start, start + BATCH_SIZE) for start in range(0, row_count, BATCH_SIZE)]
