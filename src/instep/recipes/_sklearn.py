"""scikit-learn's handwritten digits, which two recipes train on."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import instep


class Digits(NamedTuple):
    pictures: NDArray[np.uint8]  # [n, 8, 8]
    labels: NDArray[np.int64]
    held_out: NDArray[np.bool_]  # Every fifth.


def load_digits(needed_by: str) -> Digits:
    try:
        from sklearn import datasets
    except ImportError:
        raise instep.JobError(
            f"{needed_by} needs scikit-learn, which instep's `recipes` extra brings: "
            "pip install scikit-learn"
        ) from None
    digits = datasets.load_digits()
    pictures = (digits.images * (255 / 16)).round().astype(np.uint8)
    return Digits(pictures, digits.target, np.arange(len(pictures)) % 5 == 0)
