"""Models the cost of a trial and the share of repeat trials, by context.

Each quantity is modeled like a conversion rate, by `fit_response_model`.
"""

from dataclasses import dataclass

import numpy as np

from leafwise.core.arrays import FloatArray
from leafwise.data.counts import Counts
from leafwise.data.design_effect import compute_trials_per_unit
from leafwise.experiment import Experiment
from leafwise.models.bayes.binning import BinnedCounts
from leafwise.models.bayes.likelihood import RARE_EVENT_RATE, compute_log_odds
from leafwise.models.bayes.response_model import fit_response_model
from leafwise.models.bayes.split_search import CandidateSplits, PopulationSample
from leafwise.models.costs import divide_or_default
from leafwise.models.return_ratios import ReturnRatios, estimate_return_ratios

_CONSTANT_AMOUNT_TOLERANCE = 1e-4  # relative
_RETURN_STRATUM_COUNT = 16  # of contexts with similar shares of repeat trials
_MIN_RETURN_STRATUM_WIDTH = 0.05  # in log-odds of that share


@dataclass(frozen=True)
class TrafficFit:
    stratum_shares: FloatArray  # (strata, contexts, 1): of the trials, whatever their offer
    return_ratios: ReturnRatios  # (contexts, offers)
    impressions: FloatArray  # (strata, contexts, offers), per trial
    impression_costs: FloatArray  # (strata, contexts, offers)


def fit_traffic_model(
    experiment: Experiment,
    counts: Counts,
    cells: BinnedCounts,
    splits: CandidateSplits,
    sample: PopulationSample,
    downsampling_factor: int,
) -> TrafficFit:
    """Fit the share of repeat trials, the impressions per trial, and the cost per impression.

    Args:
        experiment: The spec, whose costs apply to an impression with no reported cost.
        counts: The rows of `cells`.
        cells: The training data.
        splits: The candidate splits of the trees.
        sample: The contexts at which to predict.
        downsampling_factor: `counts` holds one in this many of the unconverted trials.
    """
    default_costs = np.array(experiment.impression_costs)
    sums = cells.cost_sums
    # In the worst case, all trials and impressions of a unit are alike.
    trials_per_unit = compute_trials_per_unit(counts)
    mean_impressions = 1 + divide_or_default(
        cells.sum_by_stratum_and_offer(sums.extra_impressions).sum(axis=1, keepdims=True),
        cells.sum_by_stratum_and_offer(sums.trials).sum(axis=1, keepdims=True),
        0.0,
    )
    impressions = _fit_mean_amounts(
        cells,
        splits,
        sample,
        totals=sums.trials + sums.extra_impressions,
        exposures=sums.trials,
        means=mean_impressions,
        dispersion=trials_per_unit * _estimate_spend_dispersion(counts),
    )

    exposures = sums.costed_impressions + sums.uncosted_impressions
    totals = sums.observed_cost + sums.uncosted_impressions * default_costs[cells.offer]
    impression_costs = _fit_mean_amounts(
        cells,
        splits,
        sample,
        totals=totals,
        exposures=exposures,
        means=divide_or_default(
            cells.sum_by_offer(totals), cells.sum_by_offer(exposures), default_costs
        ),
        dispersion=trials_per_unit * float(mean_impressions.max()),
    )
    stratum_shares, return_ratios = _fit_returns(
        experiment, counts, cells, sample, downsampling_factor
    )
    return TrafficFit(stratum_shares, return_ratios, impressions, impression_costs)


def _estimate_spend_dispersion(counts: Counts) -> float:
    """Return the squared coefficient of variation of a shown trial's spend, and at least 1."""
    trial_count, spend, squares = (
        float(measure @ counts.shown)
        for measure in (counts.units, counts.spend, counts.spend_squared)
    )
    return max(trial_count * squares / spend / spend - 1, 1.0) if spend else 1.0


def _fit_mean_amounts(
    cells: BinnedCounts,
    splits: CandidateSplits,
    sample: PopulationSample,
    *,
    totals: FloatArray,
    exposures: FloatArray,
    means: FloatArray,
    dispersion: float,
) -> FloatArray:
    """Return the amount per exposure by (stratum, context, offer).

    Args:
        cells: The training data.
        splits: The candidate splits of the trees.
        sample: The contexts at which to predict.
        totals: Each cell's total amount.
        exposures: The number of amounts in each of `totals`.
        means: The amounts that the model scales. They broadcast to (strata, offers).
        dispersion: The number of exposures that count as one independent observation.
    """
    means = np.broadcast_to(means, (cells.stratum_count, cells.offer_count))
    expected = exposures * means.ravel()[cells.intercept_indices]
    if np.abs(totals - expected).sum() <= _CONSTANT_AMOUNT_TOLERANCE * expected.sum():
        return np.repeat(means[:, None], len(sample), axis=1)

    # An amount is modeled as the count of a rare event, with one event per mean amount. This is
    # conservative for costs: it assumes that an amount's standard deviation equals its mean.
    trials = np.where(expected > 0, exposures / RARE_EVENT_RATE, 0.0)
    events = np.minimum(divide_or_default(totals * exposures, expected, 0.0), trials)
    event_cells = cells.replace_outcomes(trials / dispersion, events / dispersion)
    event_rates = fit_response_model(event_cells, splits, sample, np.ones(cells.offer_count)).rates
    has_exposure = cells.sum_by_offer(exposures) > 0
    return np.asarray(means[:, None] * np.where(has_exposure, event_rates / RARE_EVENT_RATE, 1.0))


def _fit_returns(
    experiment: Experiment,
    counts: Counts,
    cells: BinnedCounts,
    sample: PopulationSample,
    downsampling_factor: int,
) -> tuple[FloatArray, ReturnRatios]:
    """Return `stratum_shares` and `return_ratios`, over all periods so that no batch decides."""
    if cells.stratum_count == 1:
        shape = (len(sample), cells.offer_count)
        return np.ones((1, len(sample), 1)), ReturnRatios(np.ones(shape), np.zeros(shape))
    trials = cells.undiscounted_trials / compute_trials_per_unit(counts)
    pooled = cells.pool_offers_and_periods().replace_outcomes(trials, trials * cells.strata)
    splits = CandidateSplits.from_binned_counts(pooled)
    fit = fit_response_model(pooled, splits, sample, np.ones(1))
    repeat_shares = fit.rates[0]

    # Stratifying prevents a bias toward an offer that is targeted at frequent visitors.
    cell_scores, context_scores = (
        compute_log_odds(shares, 1 - shares) for shares in (fit.fitted_rates, repeat_shares[:, 0])
    )
    width = max(np.ptp(context_scores) / (_RETURN_STRATUM_COUNT - 1), _MIN_RETURN_STRATUM_WIDTH)
    edges = context_scores.min() + width * np.arange(0.5, _RETURN_STRATUM_COUNT - 1)
    row_strata = edges.searchsorted(cell_scores)[cells.row_cells]
    ratios = estimate_return_ratios(
        experiment, counts, row_strata, _RETURN_STRATUM_COUNT, downsampling_factor
    )
    context_ratios = ReturnRatios(*(array[edges.searchsorted(context_scores)] for array in ratios))
    return np.array([1 - repeat_shares, repeat_shares]), context_ratios
