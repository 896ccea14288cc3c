"""Models the mean amount of a converted trial, by context and offer.

Amounts are skewed, so their logarithms show a difference with several times fewer orders. The
effects of covariates and periods are fitted to the score y = amount / (amount + the offer's typical
amount), whose log-odds are the log amount, and on which no order has more than a bounded influence.

Each offer's level then makes its fitted amounts add up to the observed ones, so the model is of the
mean and not of the median. The level is a mean log amount plus a term for the dispersion, and each
of the two is shrunk toward the other offers' as far as the evidence allows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from msgspec.structs import replace

from leafwise.core.arrays import FloatArray, IntArray
from leafwise.data.counts import Counts
from leafwise.experiment import Experiment
from leafwise.models.bayes.bayes_factors import normalize_log_weights
from leafwise.models.bayes.binning import BinnedCounts
from leafwise.models.bayes.likelihood import compute_log_odds
from leafwise.models.bayes.response_model import fit_response_model
from leafwise.models.bayes.split_search import CandidateSplits, PopulationSample
from leafwise.segmentation.segments import Arm

# {SD between offers: prior probability}
_LOCATION_SD_PRIOR = {0.03: 0.25, 0.12: 0.3, 0.35: 0.3, 1.2: 0.15}
_DISPERSION_SD_PRIOR = {0.01: 0.7, 0.08: 0.18, 0.3: 0.12}

_HETEROGENEITY_RATIO = 2.0  # of the threshold for amounts to that for rates
_MIN_AMOUNT_RATIO = 0.02  # to the expected amount; it stands in for 0 in a logarithm
_MIN_SCORE_VARIANCE = 1e-4
_PRIOR_ORDER_COUNT = 2.0  # the weight of a log variance of 1 against the observed one
_MODEL_INFORMATION = 600.0  # the precision of the model's log mean, against an arm's own orders
_MAX_BORROWED_ORDERS = 80.0  # from the same offer in other segments


@dataclass(frozen=True)
class AmountFit:
    amounts: FloatArray  # (strata, contexts, offers)
    margins: FloatArray
    variance: float  # of one order's log amount
    relative_variance: float  # of one order's amount
    order_cells: IntArray  # this field and the next three are by row of orders
    order_offers: IntArray
    order_counts: FloatArray
    ratios: FloatArray  # of the observed to the fitted amounts

    @property
    def values(self) -> FloatArray:
        """The profit of a conversion by (stratum, context, offer)."""
        return self.amounts * self.margins

    def add_to_arms(
        self,
        arms: Sequence[Arm],
        cell_segments: IntArray,
        context_weights: FloatArray,
        rates: FloatArray,
    ) -> tuple[Arm, ...]:
        """Return `arms`, ordered by segment and then by offer, with their amounts.

        Args:
            arms: The posteriors of the rates.
            cell_segments: Each cell's segment index.
            context_weights: By (segment, context), the context's share of the segment.
            rates: The conversions per trial by (stratum, context, offer), in the mix of strata.
        """
        amounts = context_weights @ (rates * self.amounts).sum(axis=0)
        amounts /= context_weights @ rates.sum(axis=0)
        order_arms = cell_segments[self.order_cells] * amounts.shape[1] + self.order_offers
        sizes, totals = (
            np.bincount(order_arms, measure, amounts.size).reshape(amounts.shape)
            for measure in (self.order_counts, self.order_counts * self.ratios)
        )
        # The offer's level is already shrunk, so only the segment's difference from it counts.
        offer_ratios = (totals.sum(axis=0) + 1e-9) / (sizes.sum(axis=0) + 1e-9)
        excess = (totals - sizes * offer_ratios) / np.maximum(np.abs(offer_ratios), 1.0)
        amounts *= np.maximum(
            1 + excess / (sizes + _MODEL_INFORMATION * self.relative_variance), 0.1
        )
        available = sizes.sum(axis=0) - sizes
        borrowed = available * _MAX_BORROWED_ORDERS / (available + _MAX_BORROWED_ORDERS)
        variances = self.variance / (sizes + borrowed + self.variance)
        return tuple(
            replace(arm, amount=amount, amount_variance=variance)
            for arm, amount, variance in zip(
                arms, amounts.ravel().tolist(), variances.ravel().tolist(), strict=True
            )
        )


def fit_amount_model(
    experiment: Experiment,
    counts: Counts,
    cells: BinnedCounts,
    splits: CandidateSplits,
    sample: PopulationSample,
    min_heterogeneity: float,
) -> AmountFit | None:
    """Fit the amounts; None unless the spec uses amounts and their total is positive.

    Args:
        experiment: The spec.
        counts: The rows of `cells`, with capped amounts.
        cells: The training data of the rates.
        splits: The candidate splits of the trees.
        sample: The contexts at which to predict.
        min_heterogeneity: As for `fit_response_model` on the rates.
    """
    if not experiment.uses_amounts or counts.value @ cells.row_weights <= 0:
        return None
    rows = np.flatnonzero(counts.valued_conversions * cells.row_weights > 0)
    amounts = counts.value[rows] / counts.valued_conversions[rows]
    # Sorting makes each sum independent of the order of the input rows.
    order = np.lexsort((counts.valued_conversions[rows], amounts, cells.row_cells[rows]))
    rows, amounts = rows[order], amounts[order]
    offers, order_cells = counts.offer[rows], cells.row_cells[rows]
    sizes = counts.valued_conversions[rows] * cells.row_weights[rows]
    # The mean of a total varies less than its orders do, so its deviation counts once per row.
    is_total = np.isnan(counts.value_squared[rows])
    degrees = np.where(is_total, np.minimum(sizes, cells.row_weights[rows]), sizes)

    def average_by_offer(values: FloatArray, weights: FloatArray = sizes) -> FloatArray:
        totals, sums = (
            np.bincount(offers, x, cells.offer_count) for x in (weights, weights * values)
        )
        return np.where(totals > 0, sums, weights @ values) / np.where(
            totals > 0, totals, weights.sum()
        )

    def estimate_variance(values: FloatArray, prior_variance: float) -> float:
        squares = sizes @ (values - average_by_offer(values)[offers]) ** 2
        freedom = max(degrees.sum() - len(np.unique(offers)), 0)
        prior_weight = _PRIOR_ORDER_COUNT if is_total.any() else _PRIOR_ORDER_COUNT / (1 + freedom)
        return float((squares + prior_weight * prior_variance) / (freedom + prior_weight))

    log_amounts = np.log(np.where(amounts > 0, amounts, 1.0))
    typical = np.exp(average_by_offer(log_amounts, sizes * (amounts > 0)))
    scores = np.maximum(amounts, 0) / (np.maximum(amounts, 0) + typical[offers])
    dispersion = max(4 * estimate_variance(scores, 1 / 24), _MIN_SCORE_VARIANCE)
    selected, indices = np.unique(order_cells, return_inverse=True)
    units, totals = (np.bincount(indices, x / dispersion) for x in (sizes, sizes * scores))
    response = fit_response_model(
        cells.select_cells(selected, units, totals),
        splits,
        sample,
        np.ones(cells.offer_count),
        _HETEROGENEITY_RATIO * min_heterogeneity,
        is_thorough=False,
    )
    fitted_scores = response.fitted_rates[indices]
    # Noise flattens the link: a shift of the log amounts moves the log-odds by this share of it.
    attenuation = (sizes @ (scores * (1 - scores))) / (
        sizes @ (fitted_scores * (1 - fitted_scores))
    )
    attenuation = float(np.clip(attenuation, 0.4, 1.0))
    order_effects, sample_effects = (
        compute_log_odds(rates, 1 - rates) / attenuation
        for rates in (fitted_scores, response.rates)
    )
    mean_effects = sample.shares @ sample_effects[0]
    ratios = amounts / (typical[offers] * np.exp(order_effects - mean_effects[offers]))
    logs = np.log(np.maximum(ratios, _MIN_AMOUNT_RATIO))
    locations = average_by_offer(logs)
    dispersions = np.log(np.maximum(average_by_offer(ratios), _MIN_AMOUNT_RATIO)) - locations
    relative_amounts = ratios / np.exp(locations + dispersions)[offers]
    variance = estimate_variance(logs, 1.0)
    dispersion_variance = estimate_variance(relative_amounts - logs, 1.0)

    margins = np.array(experiment.margins)
    offer_sizes = np.bincount(offers, sizes, cells.offer_count) + 1e-9
    stated_values = np.array(experiment.conversion_values)
    locations = _shrink_offer_effects(
        locations + np.log(typical),
        variance / offer_sizes,
        [np.zeros(len(margins)), np.log(stated_values / margins)],
        _LOCATION_SD_PRIOR,
    )
    dispersions = _shrink_offer_effects(
        dispersions,
        dispersion_variance / offer_sizes,
        [np.zeros(len(margins))],
        _DISPERSION_SD_PRIOR,
    )
    return AmountFit(
        amounts=np.exp(locations + dispersions + sample_effects - mean_effects),
        margins=margins,
        variance=variance,
        relative_variance=estimate_variance(relative_amounts, 1.0) + 1e-9,
        order_cells=order_cells,
        order_offers=offers,
        order_counts=sizes,
        ratios=relative_amounts,
    )


def _shrink_offer_effects(
    estimates: FloatArray,
    variances: FloatArray,
    prior_means: list[FloatArray],
    sd_prior: Mapping[float, float],
) -> FloatArray:
    """Return the posterior means, if effects are a constant + one of `prior_means` + noise."""
    log_weights, means = [], []
    for prior_mean, (sd, probability) in product(prior_means, sd_prior.items()):
        precisions = 1 / (variances + sd**2)
        center = prior_mean + np.average(estimates - prior_mean, weights=precisions)
        log_evidence = np.log(precisions).sum() - np.log(precisions.sum())
        log_evidence -= precisions @ (estimates - center) ** 2
        log_weights.append(np.log(probability) + log_evidence / 2)
        means.append(center + sd**2 * precisions * (estimates - center))
    return np.asarray(normalize_log_weights(np.array(log_weights))[0] @ means)
