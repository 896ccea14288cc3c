"""The split of observations into two folds, for cross-fitting."""

from dataclasses import replace

import numpy as np

from leafwise.core.arrays import FloatArray
from leafwise.data.counts import ADDITIVE_FIELDS, Counts

_CONVERSION_FIELDS = (
    "conversions",
    "converted_spend",
    "value",
    "value_squared",
    "valued_conversions",
    "repeat_conversion_pairs",
)


def split_into_folds(counts: Counts) -> tuple[Counts, Counts]:
    """Return two random halves of the units. The split does not depend on their amounts."""
    if counts.fold is not None:
        return counts.filter_rows(counts.fold % 2 == 0), counts.filter_rows(counts.fold % 2 == 1)
    if counts.cluster is not None:
        # All observations of a unit must be in one fold.
        first, second = split_into_folds(
            replace(counts, cluster=None).filter_rows(counts.cluster < 0)
        )
        clustered = counts.filter_rows(counts.cluster >= 0)
        is_even = counts.cluster[counts.cluster >= 0] % 2 == 0
        return (
            Counts.concatenate([clustered.filter_rows(is_even), first]),
            Counts.concatenate([clustered.filter_rows(~is_even), second]),
        )
    # Without unit ids, a binomial draw splits each row as a hash of the ids would.
    rng = np.random.default_rng(0)

    def sample_half(unit_counts: FloatArray) -> FloatArray:
        return np.asarray(rng.binomial(unit_counts.astype(np.int64), 0.5) + unit_counts % 1 / 2)

    conversions = sample_half(counts.conversions)
    unit_counts = conversions + sample_half(counts.units - counts.conversions)
    conversion_fractions = np.divide(
        conversions, counts.conversions, np.zeros(len(conversions)), where=counts.conversions > 0
    )
    unit_fractions = np.divide(
        unit_counts, counts.units, np.full(len(unit_counts), 0.5), where=counts.units > 0
    )
    first_fields = {}
    for name in ADDITIVE_FIELDS:
        fractions = conversion_fractions if name in _CONVERSION_FIELDS else unit_fractions
        first_fields[name] = getattr(counts, name) * fractions
    first_fields |= {"units": unit_counts, "conversions": conversions}
    second_fields = {name: getattr(counts, name) - values for name, values in first_fields.items()}
    first, second = (
        replace(counts, **fields).filter_rows(fields["units"] > 0)
        for fields in (first_fields, second_fields)
    )
    return first, second
