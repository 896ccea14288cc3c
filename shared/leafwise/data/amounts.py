"""The cap on each trial's amount, and the imputation of missing amounts."""

from dataclasses import replace
from math import inf, log, sqrt
from statistics import NormalDist

import numpy as np

from leafwise.core.arrays import FloatArray
from leafwise.data.counts import Counts, compute_amount_keys
from leafwise.experiment import Experiment

_MIN_REFERENCE_SIZE = 30  # amounts; a batch with fewer before it also uses the following ones
_MIN_TRIMMED_COUNT = 2  # this many of the largest amounts never affect a cap
_TRIMMED_SHARE = 0.005
_CAP_RATIO = 2.0  # of a cap to the largest amount that is not trimmed
_OFFER_MEDIAN_RATIO = 3.0  # the least ratio of a cap to any offer's median amount
_MAX_TOTAL_EXCESS = 10.0  # the ratio of a total to its limit, above which its amounts are unknown
_CAP_Z_SCORE = 3.3  # of a cap, in a lognormal distribution through the median and that amount


def cap_amounts(experiment: Experiment, counts: Counts) -> Counts:
    """Limit each trial's amount to ± the cap of its batch. Capped `counts` are returned as is.

    The automatic cap of a batch depends only on the trials of earlier batches, whatever their
    offer, so a mature figure does not change as the experiment goes on. A total far above its
    automatic limit says nothing about its other amounts, so they become missing.
    """
    if counts.value_cap is not None or not counts.value.any():
        return counts
    rows = np.flatnonzero(counts.value)
    caps = _compute_row_caps(experiment, counts)
    sizes = np.maximum(counts.valued_conversions[rows], 1e-12)
    limits = sizes * caps[rows]
    valued_conversions = counts.valued_conversions
    # A total can hide one absurd amount among many, so its limit is near a typical total.
    if experiment.value_cap is None and (is_total := np.isnan(counts.value_squared[rows])).any():
        limits = np.where(is_total & (sizes > 1), np.sqrt(sizes) * caps[rows], limits)
        limits = np.maximum(limits, sizes * caps[rows] / _CAP_RATIO)
        is_unknown = is_total & (sizes > 1) & (abs(counts.value[rows]) > _MAX_TOTAL_EXCESS * limits)
        limits[is_unknown] = 0.0
        valued_conversions = valued_conversions.copy()
        valued_conversions[rows[is_unknown]] = 0.0
    factors = np.ones(len(caps))
    factors[rows] = np.minimum(limits / np.abs(counts.value[rows]), 1.0)
    is_capped = factors < 1
    value = counts.value * factors
    capped_squares = np.abs(value) * np.where(is_capped, caps, 0.0)
    has_squares = ~np.isnan(counts.value_squared)
    squares = np.where(is_capped & has_squares, capped_squares, counts.value_squared)
    return replace(
        counts,
        value=value,
        value_squared=squares,
        valued_conversions=valued_conversions,
        value_cap=caps,
    )


def impute_amounts(experiment: Experiment, counts: Counts) -> Counts:
    """Give each conversion with no amount the mean of its offer's, in its batch and before.

    Without any, it gets that of all offers, or else the offer's value over its `margin`. The sum
    of squares grows by the mean square, so that imputed amounts do not shrink a variance.
    """
    missing = counts.conversions - counts.valued_conversions
    if not (missing > 1e-9).any():
        return counts
    offers = (*experiment.offers, experiment.no_offer)
    batches, batch_indices = np.unique(counts.batch, return_inverse=True)
    cells = batch_indices * len(offers) + counts.offer
    sizes, totals, squares = (
        np.bincount(cells, measure * counts.is_trial, len(batches) * len(offers))
        .reshape(len(batches), -1)
        .cumsum(axis=0)
        for measure in (counts.valued_conversions, counts.value, counts.value_squared)
    )

    def compute_means(sums: FloatArray, defaults: FloatArray) -> FloatArray:
        pooled_sizes = sizes.sum(axis=1, keepdims=True)
        pooled = sums.sum(axis=1, keepdims=True) / np.maximum(pooled_sizes, 1e-12)
        fallback = np.where(pooled_sizes > 0, pooled, defaults)
        means = np.where(sizes > 0, sums / np.maximum(sizes, 1e-12), fallback)
        return np.asarray(means.ravel()[cells])

    stated = np.array([o.get_conversion_value(ignore_info_value=True) / o.margin for o in offers])
    imputed_squares = np.where(missing > 0, missing * compute_means(squares, stated**2), 0.0)
    return replace(
        counts,
        value=counts.value + missing * compute_means(totals, stated),
        value_squared=counts.value_squared + imputed_squares,
        valued_conversions=counts.conversions,
    )


def _compute_row_caps(experiment: Experiment, counts: Counts) -> FloatArray:
    if experiment.value_cap is not None:
        cap = inf if experiment.value_cap == "none" else experiment.value_cap
        return np.full(len(counts.units), cap)
    is_valued = (counts.value != 0) & (counts.valued_conversions > 0)
    has_trials = (is_valued & counts.is_trial).any()
    rows = np.flatnonzero(is_valued & counts.is_trial if has_trials else is_valued)
    sizes = counts.valued_conversions[rows]
    keys = np.abs(compute_amount_keys(counts.value[rows], sizes))
    if not len(rows):
        return np.full(len(counts.units), inf)
    # A total's mean may be due to a single amount, so it weighs no more than one does.
    weights = np.where(np.isnan(counts.value_squared[rows]), np.minimum(sizes, 1.0), sizes)
    amounts, amount_indices = np.unique(keys, return_inverse=True)
    batches, batch_indices = np.unique(counts.batch[rows], return_inverse=True)
    histograms = np.zeros((len(batches), len(amounts)))
    np.add.at(histograms, (batch_indices, amount_indices), weights)
    histograms = histograms.cumsum(axis=0)
    first = min(int(histograms.sum(axis=1).searchsorted(_MIN_REFERENCE_SIZE)), len(batches) - 1)
    caps = np.array([_estimate_cap(amounts, histogram) for histogram in histograms[first:]])
    # An offer with few, large orders is no outlier. Its median counts from its third amount on.
    above_cap = keys > caps.min() / _OFFER_MEDIAN_RATIO
    for offer in np.unique(counts.offer[rows[above_cap]]):
        is_own = counts.offer[rows] == offer
        own = np.zeros_like(histograms)
        np.add.at(own, (batch_indices[is_own], amount_indices[is_own]), weights[is_own])
        cumulative = own.cumsum(axis=0)[first:].cumsum(axis=1)
        medians = amounts[(cumulative < cumulative[:, -1:] / 2).sum(axis=1)]
        is_known = cumulative[:, -1] > _MIN_TRIMMED_COUNT
        caps = np.maximum(caps, np.where(is_known, _OFFER_MEDIAN_RATIO * medians, 0.0))
    # The sums can be capped exactly only at an amount key.
    caps = np.array([float(f"{cap:.2g}") for cap in compute_amount_keys(caps, np.ones(len(caps)))])
    latest_earlier = batches.searchsorted(counts.batch) - 1
    return np.asarray(caps[np.maximum(latest_earlier - first, 0)])


def _estimate_cap(amounts: FloatArray, histogram: FloatArray) -> float:
    """Return the cap for a sample that has `histogram` of each of the ascending `amounts`."""
    cumulative = histogram.cumsum()
    size = float(cumulative[-1])
    trimmed = min(max(_TRIMMED_SHARE * size, _MIN_TRIMMED_COUNT), size / 2)
    median, high = amounts[cumulative.searchsorted([size / 2, size - trimmed])].tolist()
    z_score = NormalDist().inv_cdf(1 - (trimmed + 0.5) / (size + 1)) if size > 4 else 0.0
    # A small sample says little about the tail, so assume at least that of a typical shop.
    sigma = max(log(high / median) / max(z_score, 1.0), min(5 / sqrt(size), 1.0))
    return float(max(_CAP_RATIO * high, median * np.exp(_CAP_Z_SCORE * sigma)))
