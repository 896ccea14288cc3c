"""Profit in money, which omits the reward that `info_value` adds for learning."""

from dataclasses import replace

import numpy as np

from leafwise.core.arrays import FloatArray
from leafwise.data.counts import Counts
from leafwise.data.moments import Moments
from leafwise.experiment import Experiment
from leafwise.statistics.skewness import estimate_third_cumulants


def compute_monetary_profits(
    experiment: Experiment, counts: Counts, *, include_skewness: bool
) -> Moments:
    """Return each row's profit. `include_skewness` adds the third cumulant of its conversions.

    Under `outcome: value`, its `conversions` are those of `count_reported_amounts`.
    """
    profits = Moments.from_profit(experiment, counts, ignore_info_value=True)
    if experiment.uses_amounts:
        profits = replace(profits, conversions=count_reported_amounts(counts))
    if not include_skewness:
        return profits
    gross_profits = Moments.from_gross_profit(experiment, counts, ignore_info_value=True)
    return replace(profits, third_cumulant=estimate_third_cumulants(gross_profits, counts.offer))


def count_reported_amounts(counts: Counts) -> FloatArray:
    """Return each row's conversions with a nonzero, reported amount, of which intervals need some.

    Imputed amounts only repeat the others, and a lone outlier has nothing to be capped against.
    """
    return np.asarray(counts.valued_conversions * (counts.value != 0))


def get_event_noun(uses_amounts: bool) -> str:
    """Return the plural noun for what an interval needs a minimum count of."""
    return "conversions with an amount" if uses_amounts else "conversions"


def has_info_value(experiment: Experiment) -> bool:
    """Return whether the model values a conversion at other than the money that it earns."""
    is_adjusted = any(offer.info_value not in (None, 1) for offer in experiment.offers)
    return is_adjusted and not experiment.uses_amounts


def remove_info_value(experiment: Experiment) -> Experiment:
    """Return `experiment` with each offer's `info_value` at 1."""
    if not has_info_value(experiment):
        return experiment
    offers = tuple(offer.model_copy(update={"info_value": None}) for offer in experiment.offers)
    return experiment.model_copy(update={"offers": offers})
