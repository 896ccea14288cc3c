"""Estimate a prior from the between-offer variance of past experiments.

This is the Paule-Mandel estimator, pooled over experiments. It finds the τ at which the offers'
squared deviations from their experiment's mean, each divided by its sampling variance plus τ², sum
to their degrees of freedom.
"""

import numpy as np
from scipy.optimize import brentq

from leafwise.core.arrays import FloatArray, IntArray
from leafwise.core.errors import BadInput, format_parameter
from leafwise.data.amounts import cap_amounts
from leafwise.data.counts import Counts
from leafwise.data.moments import Moments
from leafwise.experiment import Experiment
from leafwise.experiment.sections import Prior, ValueCap

_MIN_CONVERSIONS_PER_EXPERIMENT = 10


def fit_prior(
    experiment_ids: IntArray, moments: Moments, *, is_value_outcome: bool = False
) -> tuple[Prior, int]:
    """Fit a prior to the offers of past experiments.

    Args:
        experiment_ids: Each offer's experiment.
        moments: Each offer's outcome moments.
        is_value_outcome: Whether outcomes are amounts. Otherwise they are conversions, compared on
            the log-odds scale because higher rates differ more.

    Returns:
        The prior, and the number of experiments that had enough data to be used.

    Raises:
        BadInput: If no experiment has enough data, or one has no variance.
    """
    has_units = moments.units >= 2
    groups = np.unique(experiment_ids[has_units], return_inverse=True)[1]
    moments = moments[has_units]
    event_counts = np.bincount(groups, moments.conversions)
    if not is_value_outcome:
        event_counts = np.minimum(event_counts, np.bincount(groups, moments.units) - event_counts)
    has_enough_data = (np.bincount(groups) >= 2) & (event_counts >= _MIN_CONVERSIONS_PER_EXPERIMENT)
    is_usable = has_enough_data[groups]
    if not is_usable.any():
        raise BadInput(
            f"no past experiment has two offers and {_MIN_CONVERSIONS_PER_EXPERIMENT} conversions; "
            "leave `prior` out, and it is learned from the experiment's own first batch"
        )
    groups = np.unique(groups[is_usable], return_inverse=True)[1]
    moments = moments[is_usable]
    totals = moments.group_by((groups, int(groups.max()) + 1))
    experiment_means, median_mean = totals.mean[groups], float(np.median(totals.mean))
    if is_value_outcome:
        deviations = moments.mean - experiment_means
        unit_variances = (totals.variance_of_mean * totals.units)[groups]
        scale = 1.0
    else:
        slopes = experiment_means * (1 - experiment_means)  # d(rate) / d(log odds)
        deviations = (moments.mean - experiment_means) / slopes
        unit_variances = 1 / slopes
        scale = median_mean * (1 - median_mean)
    if not unit_variances.all():
        raise BadInput(
            "in one past experiment every unit has the same amount; "
            f"check `{format_parameter('value')}`"
        )
    tau = _estimate_tau(groups, deviations, unit_variances / moments.units)
    prior = Prior(mean=_round_to_three_digits(median_mean), sd=_round_to_three_digits(tau * scale))
    return prior, len(totals.units)


def cap_past_amounts(
    experiment_ids: IntArray, offer_ids: IntArray, amounts: FloatArray, value_cap: ValueCap | None
) -> FloatArray:
    """Return the units' `amounts`, capped within each past experiment as under `value_cap`."""
    spec = Experiment.from_dict(
        {"name": "past", "goal": "order", "offers": ["any"], "value_cap": value_cap}
    )
    capped, valued_rows = amounts.copy(), np.flatnonzero(amounts)
    valued_rows = valued_rows[np.argsort(experiment_ids[valued_rows], kind="stable")]
    for rows in np.split(valued_rows, np.flatnonzero(np.diff(experiment_ids[valued_rows])) + 1):
        ones = np.ones(len(rows))
        counts = Counts(
            covariates=np.empty((len(rows), 0)),
            offer=offer_ids[rows],
            units=ones,
            conversions=ones,
            value=amounts[rows],
            value_squared=amounts[rows] ** 2,
        )
        capped[rows] = cap_amounts(spec, counts).value
    return capped


def _estimate_tau(groups: IntArray, deviations: FloatArray, variances: FloatArray) -> float:
    """Return τ, the standard deviation of the offers' true means within a group."""
    degrees_of_freedom = len(groups) - (groups.max() + 1)

    def compute_excess_statistic(tau: float) -> float:
        weights = 1 / (variances + tau**2)
        group_means = np.bincount(groups, weights * deviations) / np.bincount(groups, weights)
        return float(weights @ (deviations - group_means[groups]) ** 2 - degrees_of_freedom)

    # A τ below its own standard error would overstate the evidence that the offers are equal.
    min_tau = float(np.sqrt(np.median(variances) * np.sqrt(2 / degrees_of_freedom)))
    if compute_excess_statistic(min_tau) <= 0:
        return min_tau
    max_tau = 2 * np.ptp(deviations) + min_tau
    return float(brentq(compute_excess_statistic, min_tau, max_tau, xtol=1e-6 * min_tau))


def _round_to_three_digits(value: float) -> float:
    return float(f"{value:.3g}")
