"""Each offer's delay curve, and what it implies for the rows of pending trials.

The curve F(age) is the share of a window's conversions that is visible at that age. It is fitted
on converted trials alone, given that each delay is below its trial's age. Drift and targeting
change the rates and not that distribution, so they do not bias it. The parameters are reverse
hazards: h = P(the delay is in a bin | it is in or before that bin).
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import betaln, softmax

from leafwise.core.arrays import FloatArray, IntArray
from leafwise.data.counts import Counts
from leafwise.data.window_fractions import (
    AGE_BIN_COUNT,
    AGE_BIN_ENDS,
    BINS_PER_OCTAVE,
    compute_age_bins,
)
from leafwise.experiment import Experiment
from leafwise.models.delays.tail_model import (
    DelayTables,
    TailPosterior,
    fit_tail_posterior,
    interpolate_visible_shares,
)
from leafwise.models.offer_values import estimate_conversion_values
from leafwise.segmentation.segments import DelayCurve

# The weights of the parametric hazards against the observed ones, in conversions at risk.
_HAZARD_WEIGHT_PRIOR = {1000.0: 0.7, 100.0: 0.2, 5.0: 0.1}  # {weight: prior probability}
_UNFITTED_HAZARD_WEIGHT = 2.0  # at the early ages, which the parametric fit ignores
_POOLED_EVENT_WEIGHT = 15.0  # in expected events, against a misfit that all offers share
_MIN_RELATIVE_SD = 0.05  # of an offer's log exposure, per share that is not visible yet
_UNSEEN_TAIL_SD = 0.3  # of a log rate, per share of the window that no trial has reached
_MAX_RATE = 0.95
_AMOUNT_SLOPE_SD = 0.4  # of the log amount, between the earliest and the latest conversions
_CURVE_BINS = np.arange(AGE_BIN_COUNT - 1, -1, -BINS_PER_OCTAVE)[:12][::-1]


@dataclass(frozen=True)
class DelayFit:
    log_shares: FloatArray  # by (offer, age bin): log F at the bin's end
    rates: FloatArray  # by offer, projected
    variances: FloatArray  # by offer: of its log rate against the others', from the projection
    curves: tuple[DelayCurve, ...]

    def get_visible_shares(self, counts: Counts) -> FloatArray:
        """Return F(age) for each row."""
        shares = interpolate_visible_shares(self.log_shares)
        return np.asarray(shares[counts.offer, _get_age_columns(counts)])

    def compute_effective_trials(self, counts: Counts, visible_shares: FloatArray) -> FloatArray:
        """Return the mature trials that each row is worth.

        A pending trial with no conversion counts as F (1 − p) / (1 − p F) of a failure, which makes
        conversions / trials unbiased at any rate p.
        """
        rates = self.rates[counts.offer]
        weights = visible_shares * (1 - rates) / (1 - rates * visible_shares)
        return np.asarray(counts.conversions + weights * (counts.units - counts.conversions))

    def compute_delay_quantiles(self, counts: Counts) -> tuple[FloatArray, FloatArray]:
        """Return F at the start and at the end of each row's delay bin; NaN if it has none."""
        delays = np.full(len(counts.units), np.nan) if counts.delay is None else counts.delay
        edges = np.pad(np.exp(self.log_shares), ((0, 0), (1, 0)))
        bins = compute_age_bins(delays)
        start, end = (
            np.where(np.isnan(delays), np.nan, edges[counts.offer, bins + step]) for step in (0, 1)
        )
        return start, end

    def project_amounts(self, counts: Counts) -> Counts:
        """Scale the amounts of pending trials, if early orders are smaller or larger than late."""
        rows = np.flatnonzero((counts.value > 0) & (counts.valued_conversions > 0))
        orders = counts.filter_rows(rows)
        quantiles = np.mean(self.compute_delay_quantiles(orders), axis=0)
        weights = np.where(np.isnan(quantiles), 0.0, orders.valued_conversions * orders.shown)
        if counts.age is None or weights.sum() < 2:
            return counts

        def center_by_offer(values: FloatArray) -> FloatArray:
            sums, sizes = (
                np.bincount(orders.offer, array) for array in (weights * values, weights)
            )
            return np.asarray(values - (sums / np.maximum(sizes, 1e-12))[orders.offer])

        x = center_by_offer(np.nan_to_num(quantiles))
        y = center_by_offer(np.log(orders.value / orders.valued_conversions))
        ridge = np.average(y**2, weights=weights) / _AMOUNT_SLOPE_SD**2 + 1e-12
        slope = weights @ (x * y) / (weights @ x**2 + ridge)
        factors = np.ones(len(counts.units))
        factors[rows] = np.exp(slope * (1 - self.get_visible_shares(orders)) / 2)
        return replace(
            counts, value=counts.value * factors, value_squared=counts.value_squared * factors**2
        )


def estimate_visible_shares(experiment: Experiment, counts: Counts) -> FloatArray:
    """Return the share of each row's conversions that is visible at its age.

    It is 0 for all pending rows until a delay is known. Covariates are not used.
    """
    shares = (_get_age_columns(counts) == AGE_BIN_COUNT).astype(float)
    if (counts.offer == experiment.no_offer_index).any():
        experiment = experiment.append_no_offer()
    fit = None if shares.all() else fit_delays(experiment, counts)
    return fit.get_visible_shares(counts) if fit else shares


def fit_delays(
    experiment: Experiment, counts: Counts, downsampling_factor: int = 1
) -> DelayFit | None:
    """Fit the delays of the shown trials; None unless `counts.has_known_delays`."""
    if counts.delay is None or not counts.has_known_delays:
        return None
    tables = _tabulate_delays(counts, counts.delay, len(experiment.offers), downsampling_factor)
    tail = fit_tail_posterior(tables, estimate_conversion_values(experiment, counts))
    hazards = _correct_hazards(tables, tail)
    log_survivals = np.log1p(-hazards.clip(0, 0.999))
    log_shares = np.pad(log_survivals[:, ::-1].cumsum(axis=1)[:, ::-1], ((0, 0), (0, 1)))
    log_shares = np.maximum(log_shares, tail.log_shares.min() - 10)

    trials = np.maximum(tables.trials.sum(axis=1), 1e-9)
    exposures = (tables.trials * interpolate_visible_shares(log_shares)).sum(axis=1)
    exposures = np.maximum(exposures, np.maximum(tables.conversions, 1e-9))
    rates = tables.conversions / exposures
    min_variances = (_MIN_RELATIVE_SD * (1 - exposures / trials)) ** 2
    variances = tail.total_variances + min_variances + (1 - rates) / (tables.conversions + 1)
    # A second wave of conversions may lie beyond the oldest trials, so the rate can be higher.
    oldest_ages = np.where(tables.trials > 0, np.append(AGE_BIN_ENDS, 1), 0).max(axis=1)
    tail_variances = (_UNSEEN_TAIL_SD * (1 - oldest_ages)) ** 2
    low_ratios, high_ratios = np.exp(1.96 * np.sqrt([variances, variances + tail_variances]))
    columns = zip(
        np.exp(log_shares[:, _CURVE_BINS]).round(4).tolist(),
        (tables.conversions / trials).tolist(),
        rates.tolist(),
        (rates / low_ratios).tolist(),
        np.minimum(np.maximum(tables.conversions, 0.5) / exposures * high_ratios, 1).tolist(),
        tables.trials[:, :-1].sum(axis=1).tolist(),
        strict=True,
    )
    ages = (AGE_BIN_ENDS[_CURVE_BINS] * experiment.window_seconds).tolist()
    return DelayFit(
        log_shares=log_shares,
        rates=np.minimum(rates, _MAX_RATE),
        variances=tail.own_variances + min_variances,
        curves=tuple(DelayCurve(ages, *values) for values in columns),
    )


def _correct_hazards(tables: DelayTables, tail: TailPosterior) -> FloatArray:
    """Move the parametric hazards toward the observed ones, as far as they misfit each offer."""
    hazards = -np.expm1(-np.diff(tail.log_shares))
    events, at_risk = tables.events[:, 1:], tables.at_risk[:, 1:]
    expected = (at_risk * hazards).sum(axis=0)
    hazards *= (events.sum(axis=0) + _POOLED_EVENT_WEIGHT) / (expected + _POOLED_EVENT_WEIGHT)
    hazards = hazards.clip(1e-6, 1 - 1e-6)
    is_fitted = np.arange(1, AGE_BIN_COUNT) >= tail.first_fitted_bin
    weights = np.where(
        is_fitted, np.array([*_HAZARD_WEIGHT_PRIOR])[:, None, None], _UNFITTED_HAZARD_WEIGHT
    )
    alpha, beta = weights * hazards, weights * (1 - hazards)
    survivors = np.maximum(at_risk - events, 0)
    log_evidence = (betaln(alpha + events, beta + survivors) - betaln(alpha, beta)).sum(axis=2)
    log_priors = np.log([*_HAZARD_WEIGHT_PRIOR.values()])[:, None]
    posteriors = softmax(log_priors + log_evidence, axis=0)[:, :, None]
    return np.asarray((posteriors * (alpha + events) / (weights + at_risk)).sum(axis=0))


def _get_age_columns(counts: Counts) -> IntArray:
    """Return each row's age bin, or `AGE_BIN_COUNT` if it is mature."""
    if counts.age is None:
        return np.full(len(counts.units), AGE_BIN_COUNT)
    return np.where(counts.age >= 1, AGE_BIN_COUNT, compute_age_bins(counts.age))


def _tabulate_delays(
    counts: Counts, delays: FloatArray, offer_count: int, downsampling_factor: int
) -> DelayTables:
    def tabulate(offer: IntArray, bins: IntArray, weights: FloatArray) -> FloatArray:
        width = AGE_BIN_COUNT + 1
        return np.bincount(offer * width + bins, weights, offer_count * width).reshape(-1, width)

    ages, conversions = _get_age_columns(counts), counts.conversions * counts.shown
    trials = conversions + downsampling_factor * (counts.units * counts.shown - conversions)
    rows = np.flatnonzero((conversions > 0) & ~np.isnan(delays))
    delay_bins = compute_age_bins(delays[rows])
    # A trial's own age bin is only partly observed, so a conversion in that bin is left out.
    weights = conversions[rows] * (delay_bins < ages[rows])
    events = tabulate(counts.offer[rows], delay_bins, weights)
    exits = tabulate(counts.offer[rows], ages[rows], weights)
    return DelayTables(
        events=events[:, :-1],
        at_risk=np.maximum((events - exits).cumsum(axis=1)[:, :-1], 0),
        trials=tabulate(counts.offer, ages, trials),
        conversions=counts.sum_by_offer(conversions, offer_count),
    )
