"""A first estimate of each offer's profit per conversion, for the priors of the models."""

import numpy as np

from leafwise.core.arrays import FloatArray
from leafwise.data.counts import Counts
from leafwise.experiment import Experiment

_PRIOR_AMOUNT_COUNT = 2.0  # the weight of the overall mean amount in an offer's


def estimate_conversion_values(experiment: Experiment, counts: Counts) -> FloatArray:
    """Return the spec's values or, under `outcome: value`, each margin × the mean amount."""
    sizes, totals = (
        counts.sum_by_offer(measure * counts.shown, len(experiment.offers))
        for measure in (counts.valued_conversions, counts.value)
    )
    if not experiment.uses_amounts or totals.sum() <= 0:
        return np.array(experiment.conversion_values)
    prior_total = _PRIOR_AMOUNT_COUNT * totals.sum() / sizes.sum()
    amounts = (np.maximum(totals, 0) + prior_total) / (sizes + _PRIOR_AMOUNT_COUNT)
    return np.asarray(amounts * experiment.margins)
