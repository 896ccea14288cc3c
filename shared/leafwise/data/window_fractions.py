"""The geometric grid on which trials' ages and conversions' delays are counted."""

import numpy as np

from leafwise.core.arrays import FloatArray, IntArray

BINS_PER_OCTAVE = 3
AGE_BIN_COUNT = 60  # the first bin also holds everything earlier

AGE_BIN_ENDS = 2.0 ** ((np.arange(AGE_BIN_COUNT) + 1 - AGE_BIN_COUNT) / BINS_PER_OCTAVE)
"""The upper edge of each bin, as a fraction of `window`. The last is 1."""

AGE_BIN_CENTERS = AGE_BIN_ENDS * 2 ** (-0.5 / BINS_PER_OCTAVE)


def compute_age_bins(fractions: FloatArray) -> IntArray:
    """Return the bin of each of `fractions`. One of 1 or more is in the last bin."""
    return np.asarray(AGE_BIN_ENDS[:-1].searchsorted(fractions), np.int64)


def round_window_fractions(fractions: FloatArray) -> FloatArray:
    """Return the center of each fraction's bin, which is below 1. NaN stays NaN.

    The ledger has the same rule in SQL.
    """
    return np.where(np.isnan(fractions), np.nan, AGE_BIN_CENTERS[compute_age_bins(fractions)])
