"""The amounts that a user assumes, to simulate an experiment or to compute its power."""

from collections.abc import Sequence

import numpy as np

from leafwise.core import limits
from leafwise.core.arrays import FloatArray
from leafwise.core.errors import BadInput, format_parameter
from leafwise.data.auto_settings import resolve_auto_settings
from leafwise.data.counts import Counts
from leafwise.experiment import Experiment

_MIN_AMOUNT = 1e-6
_MAX_SD_RATIO = 30  # of an amount's standard deviation to its mean


def expand_amounts(amounts: Sequence[float], offer_count: int) -> FloatArray:
    """Return a mean amount per offer. `amounts` has one for each offer, or one for all."""
    if len(amounts) not in (1, offer_count):
        raise BadInput(
            f"{format_parameter('amounts')}: got {len(amounts)} amounts for {offer_count} rates; "
            "give one for each, or one for all"
        )
    for amount in amounts:
        if not _MIN_AMOUNT <= amount <= limits.MAX_MONEY_AMOUNT:
            raise BadInput(
                f"{format_parameter('amounts')}: each must be from {_MIN_AMOUNT:g} to "
                f"{limits.MAX_MONEY_AMOUNT:g}, not {amount:g}"
            )
    return np.resize(np.array(amounts, float), offer_count)


def expand_amount_sd(amount_sd: float | None, amounts: FloatArray) -> FloatArray:
    """Return a standard deviation for each of the mean `amounts`. None makes it equal the mean."""
    if amount_sd is None:
        return amounts
    if not 0 <= amount_sd <= _MAX_SD_RATIO * amounts.min():
        raise BadInput(
            f"{format_parameter('amount_sd')}: must be from 0 to {_MAX_SD_RATIO} times the "
            f"smallest mean amount, {amounts.min():g}, not {amount_sd:g}"
        )
    return np.full(amounts.shape, amount_sd)


def resolve_outcome_for_amounts(experiment: Experiment) -> Experiment:
    """Return `experiment` with the `outcome` that it gets if its conversions carry amounts."""
    ones = np.ones(1)
    valued_trial = Counts(
        covariates=np.full((1, len(experiment.covariates)), np.nan),
        offer=np.zeros(1, np.int64),
        units=ones,
        conversions=ones,
        value=ones,
    )
    return resolve_auto_settings(experiment, valued_trial)
