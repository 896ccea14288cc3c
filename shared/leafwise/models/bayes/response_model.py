"""Fits intercepts + curves + trees on the log-odds.

Whichever of the curves and the trees is fitted first takes the effects that both could explain.
So both orders and an intermediate one are fitted, and averaged by their evidence.
"""

from dataclasses import dataclass, replace

import numpy as np

from leafwise.core.arrays import FloatArray
from leafwise.models.bayes.additive_model import fit_additive_model
from leafwise.models.bayes.bayes_factors import normalize_log_weights
from leafwise.models.bayes.binning import BinnedCounts
from leafwise.models.bayes.intercepts import InterceptModel
from leafwise.models.bayes.kernels import HESSIAN
from leafwise.models.bayes.likelihood import (
    compute_derivatives,
    compute_log_likelihood,
    compute_rates,
)
from leafwise.models.bayes.offer_drift import OfferDrift, fit_offer_drift
from leafwise.models.bayes.split_search import CandidateSplits, PopulationSample
from leafwise.models.bayes.tree_ensemble import fit_tree_ensemble

HETEROGENEITY_THRESHOLD = 1.5  # about 5% of fits to a homogeneous population exceed it

_CURVE_FRACTIONS = (0.0, 0.5)  # of the curves, in the offset of each further tree ensemble
_LARGE_CELL_COUNT = 150_000  # from here on, the evidence selects one order; skip the intermediate
_MIN_REFIT_DRIFT = 0.15  # in log-odds; below it, the first trees need no refit
_EVIDENCE_TEMPERATURE = 1.5  # divides an order's log evidence, which is only approximate


@dataclass(frozen=True)
class ResponseFit:
    fitted_rates: FloatArray  # per cell, for its assigned offer and its period
    rates: FloatArray  # (strata, contexts, offers), in each stratum's latest period
    heterogeneity: float  # the log likelihood ratio of some covariate effects to none
    drift: OfferDrift


def fit_response_model(
    cells: BinnedCounts,
    splits: CandidateSplits,
    sample: PopulationSample,
    conversion_values: FloatArray,
    min_heterogeneity: float = HETEROGENEITY_THRESHOLD,
    *,
    is_thorough: bool = True,
) -> ResponseFit:
    """Fit the conversion rates.

    Args:
        cells: The training data.
        splits: The candidate splits of the trees.
        sample: The contexts at which to predict `ResponseFit.rates`.
        conversion_values: By offer, for the prior on the intercepts.
        min_heterogeneity: Below this `ResponseFit.heterogeneity`, all covariate effects are 0.
        is_thorough: If False, the intermediate order is skipped.
    """
    intercept_model = InterceptModel(cells, conversion_values)
    intercepts = intercept_model.fit_initial_intercepts()
    curves = fit_additive_model(cells, intercepts.compute_cell_log_odds(cells))
    intercepts = intercept_model.refit_intercepts(intercepts, curves.fitted_log_odds)
    trees = fit_tree_ensemble(
        cells, splits, intercepts.compute_cell_log_odds(cells) + curves.fitted_log_odds
    )
    # Targeting raises later batches' rates, which resembles drift until covariates are included.
    drift = OfferDrift.create_stationary(cells)
    if cells.offer_count > 1 and max(cells.period_counts) > 1:
        constant_effects = curves.fitted_log_odds + trees.compute_latest_log_odds(cells)
        intercepts = intercept_model.refit_intercepts(intercepts, constant_effects)
        drift = fit_offer_drift(cells, intercepts.compute_cell_log_odds(cells) + constant_effects)
        intercepts = replace(intercepts, drift=drift.log_odds)
        if np.abs(drift.log_odds).max() > _MIN_REFIT_DRIFT:
            intercepts = intercept_model.refit_intercepts(intercepts, constant_effects)
            offset = intercepts.compute_cell_log_odds(cells) + curves.fitted_log_odds
            trees = fit_tree_ensemble(cells, splits, offset)
    intercepts = intercept_model.refit_intercepts(
        intercepts, curves.fitted_log_odds + trees.fitted_log_odds
    )
    offset = intercepts.compute_cell_log_odds(cells)
    ensembles = [trees]
    is_thorough &= len(cells) < _LARGE_CELL_COUNT
    fractions = _CURVE_FRACTIONS if is_thorough else _CURVE_FRACTIONS[:1]
    for fraction in fractions:
        partial_offset = offset + fraction * curves.fitted_log_odds
        ensembles.append(fit_tree_ensemble(cells, splits, partial_offset))
    candidates = [
        (fit_additive_model(cells, offset + ensemble.fitted_log_odds), ensemble)
        for ensemble in ensembles
    ]
    log_evidence = [
        compute_log_likelihood(cells, offset, additive.fitted_log_odds, ensemble.fitted_log_odds)
        - additive.penalty
        - ensemble.penalty
        for additive, ensemble in candidates
    ]
    weights, _ = normalize_log_weights(np.array(log_evidence) / _EVIDENCE_TEMPERATURE)

    cell_effects = np.zeros(len(cells))
    sample_effects = np.zeros((cells.stratum_count, len(sample), cells.offer_count))
    sample_codes = [sample.build_codes_in_period(period) for period in cells.latest_periods]
    for weight, components in zip(weights, candidates, strict=True):
        candidate_effects = np.zeros_like(sample_effects)
        for component in components:
            cell_effects += weight * component.fitted_log_odds
            for stratum_effects, codes in zip(candidate_effects, sample_codes, strict=True):
                component.add_log_odds(stratum_effects, codes)
        sample_effects += weight * candidate_effects

    information = cells.sum_by_stratum_and_offer(compute_derivatives(cells, offset)[:, HESSIAN])
    # The prior on an offer's intercept describes the population, not only the units assigned to it.
    mean_effects = sample.shares @ sample_effects
    sample_effects -= mean_effects[:, None]
    cell_effects -= mean_effects.ravel()[cells.intercept_indices]
    intercepts = replace(intercepts, offer_effects=intercepts.offer_effects + mean_effects.ravel())
    # A split on the period alone is evidence too, but not of a difference between contexts.
    chi_square = float(np.vdot(sample.shares @ sample_effects**2, information))
    heterogeneity = min(max(curves.max_log_evidence, ensembles[1].max_log_evidence), chi_square)
    if heterogeneity < min_heterogeneity:
        cell_effects.fill(0.0)
        sample_effects.fill(0.0)
    intercepts = intercept_model.refit_intercepts(intercepts, cell_effects)
    return ResponseFit(
        fitted_rates=compute_rates(intercepts.compute_cell_log_odds(cells) + cell_effects),
        rates=compute_rates(intercepts.compute_latest_log_odds(cells)[:, None] + sample_effects),
        heterogeneity=heterogeneity,
        drift=drift,
    )
