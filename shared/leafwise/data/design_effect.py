"""The design effect of the correlation between a unit's trials."""

import numpy as np

from leafwise.data.counts import Counts


def compute_trials_per_unit(counts: Counts) -> float:
    """Return the mean number of trials of a unit; 1 if `counts` has no first trial."""
    repeat_count = counts.units[counts.is_repeat].sum()
    first_count = counts.units[~counts.is_repeat].sum() if repeat_count else 0.0
    return float(1 + repeat_count / first_count) if first_count else 1.0


def estimate_design_effect(
    counts: Counts, downsampling_factor: int = 1, *, is_sticky: bool = True
) -> float:
    """Return the variance of a conversion count, relative to that of independent trials.

    The variance has a term of 2 for each pair of conversions of one unit above the expected
    number. With U units, Y₁ conversions in first trials, and Y₂ in R repeat trials, independent
    trials have at least

        Y₁ Y₂ / U + (Y₂² / U − Y₂² / R) / 2

    pairs, and more if units differ in their number of trials. The estimate then errs high.

    Args:
        counts: The trials that got an offer.
        downsampling_factor: `counts` holds one in this many of the unconverted trials.
        is_sticky: False if each trial's offer is resampled. `repeat_conversion_pairs` then
            holds only the pairs that drew one offer, and is divided by the probability of that.
    """
    pair_count = counts.repeat_conversion_pairs @ counts.shown
    if not pair_count:
        return 1.0
    if not is_sticky:
        probabilities = np.nan_to_num(counts.probability, nan=1.0)
        pair_count /= np.average(probabilities, weights=counts.conversions)
    trials = counts.conversions + downsampling_factor * (counts.units - counts.conversions)
    unit_count = max(float(trials @ ~counts.is_repeat), 1.0)
    conversions, shown_trials = (
        np.bincount(counts.is_repeat, measure * counts.shown, 2)
        for measure in (counts.conversions, trials)
    )
    rates = conversions / np.maximum(shown_trials, 1.0)
    first, repeat = conversions
    null_pair_count = repeat * (first / unit_count + (repeat / unit_count - rates[1]) / 2)
    excess_pair_count = max(float(pair_count) - max(float(null_pair_count), 0.0), 0.0)
    return float(1 + 2 * excess_pair_count / max(float(conversions @ (1 - rates)), 1.0))
