"""An intercept per offer, and the drift of the base rate between periods.

The log-odds of offer a in period t include α_a + b_t + d_at. `offer_drift` fits d, and the
other two have Gaussian priors:

    α_a = μ − κ log(value_a) + N(0, τ²)        κ = 0: similar rates; κ = 1: similar revenues
    b_t = a random walk + independent noise

κ, τ and the two drift scales each come from a short grid, and the fit averages over the grid by
evidence. So batches are pooled when the base rate is stable, and not when it drifts.

Repeat trials have their own walk b, and the intercepts α_a + ρ + N(0, (τ / 2)²), with a wide prior
on ρ. So an offer's share of repeat trials does not bias its comparison with the others.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.linalg import block_diag

from leafwise.core.arrays import FloatArray
from leafwise.models.bayes.bayes_factors import normalize_log_weights
from leafwise.models.bayes.binning import BinnedCounts
from leafwise.models.bayes.likelihood import compute_log_odds, compute_rates

_OFFER_SD_PRIOR = {0.045: 0.45, 0.13: 0.3, 0.4: 0.17, 1.5: 0.08}  # {τ: prior probability}
DRIFT_PRIOR = {  # {(SD of a random-walk step, SD of the noise): prior probability}
    (0.003, 0.003): 0.6,
    (0.04, 0.02): 0.1,
    (0.02, 0.12): 0.05,
    (0.15, 0.03): 0.1,
    (0.15, 0.3): 0.05,
    (0.5, 0.05): 0.1,
}
_GRAND_MEAN_SD = 3.0  # of μ around the pooled log-odds, and of ρ around 0
_REPEAT_SD_RATIO = 0.5  # of an offer's own effect on repeat trials, to τ
_MAX_PRIOR_RATE = 0.9
_MAX_NEWTON_STEP_COUNT = 30


@dataclass(frozen=True)
class Intercepts:
    offer_effects: FloatArray  # by (stratum, offer), flattened
    period_effects: FloatArray
    drift: FloatArray  # by (stratum and offer, period): each offer's own movement

    @property
    def table(self) -> FloatArray:
        """The log-odds by (stratum and offer, period)."""
        return np.asarray(self.offer_effects[:, None] + self.period_effects + self.drift)

    def compute_cell_log_odds(self, cells: BinnedCounts) -> FloatArray:
        """Return α_a + b_t + d_at for each of `cells`."""
        return np.asarray(self.table.ravel()[cells.table_indices])

    def compute_latest_log_odds(self, cells: BinnedCounts) -> FloatArray:
        """Return the log-odds by (stratum, offer), in each stratum's latest period."""
        table = self.table.reshape(cells.stratum_count, cells.offer_count, -1)
        return np.asarray(table[np.arange(cells.stratum_count), :, cells.latest_periods])


class InterceptModel:
    """Fits the intercepts, with the rest of the model held fixed.

    In its tables by (offer, period), each offer has a row per stratum.
    """

    def __init__(self, cells: BinnedCounts, conversion_values: FloatArray) -> None:
        self._cells = cells
        self._units = cells.sum_by_offer_and_period(cells.units)
        self._conversions = cells.sum_by_offer_and_period(cells.conversions)
        conversion_count = cells.conversions.sum()
        failure_count = cells.units.sum() - conversion_count
        self._pooled_log_odds = float(np.log((conversion_count + 0.5) / (failure_count + 0.5)))
        self._log_priors, self._prior_means, self._prior_precisions = _build_gaussian_priors(
            conversion_values, cells.period_counts, self._pooled_log_odds
        )

    def fit_initial_intercepts(self) -> Intercepts:
        """Fit the intercepts with no covariate effects."""
        offer_count, period_count = self._units.shape
        offer_effects = np.full(offer_count, self._pooled_log_odds)
        initial = Intercepts(offer_effects, np.zeros(period_count), np.zeros(self._units.shape))
        return self.refit_intercepts(initial, 0.0)

    def refit_intercepts(self, initial: Intercepts, offset: FloatArray | float) -> Intercepts:
        """Fit the intercepts, starting at `initial`, on top of the per-cell log-odds `offset`.

        After one pass over the cells, Newton's method runs on a table by (offer, period).
        """
        cells, offer_count = self._cells, len(self._units)
        expected = cells.sum_by_offer_and_period(
            cells.units * compute_rates(initial.compute_cell_log_odds(cells) + offset)
        )
        table_offset = compute_log_odds(expected, self._units - expected)
        table_offset -= initial.offer_effects[:, None] + initial.period_effects
        effects = np.concatenate([initial.offer_effects, initial.period_effects])
        for _ in range(_MAX_NEWTON_STEP_COUNT):
            log_odds = table_offset + effects[:offer_count, None] + effects[offer_count:]
            step = self._compute_posterior_mean(effects, compute_rates(log_odds)) - effects
            effects += step.clip(-1, 1)
            if np.abs(step).max() < 0.01:
                break
        return Intercepts(effects[:offer_count], effects[offer_count:], initial.drift)

    def _compute_posterior_mean(self, effects: FloatArray, rates: FloatArray) -> FloatArray:
        """Average over the priors, with the log-likelihood approximated as quadratic at `effects`.

        By (offer, period), the gradient is g = conversions − units × rate, and the Hessian is
        h = units × rate × (1 − rate).
        """
        g = self._conversions - self._units * rates
        h = self._units * rates * (1 - rates)
        gradient = np.concatenate([g.sum(axis=1), g.sum(axis=0)])
        hessian = np.block([[np.diag(h.sum(axis=1)), h], [h.T, np.diag(h.sum(axis=0))]])
        deviations = self._prior_means - effects
        prior_gradients = np.einsum("kij,kj->ki", self._prior_precisions, deviations)
        posterior_gradients = gradient + prior_gradients
        posterior_precisions = hessian + self._prior_precisions
        steps = np.linalg.solve(posterior_precisions, posterior_gradients[..., None])[..., 0]
        quadratic_terms = (posterior_gradients * steps - deviations * prior_gradients).sum(axis=1)
        log_determinants = np.linalg.slogdet(posterior_precisions).logabsdet
        weights, _ = normalize_log_weights(
            self._log_priors + (quadratic_terms - log_determinants) / 2
        )
        return effects + weights @ steps


def _build_gaussian_priors(
    conversion_values: FloatArray, period_counts: tuple[int, ...], pooled_log_odds: float
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return, per grid point, the log probability plus log normalizer, the mean and the precision.

    The mean of α_a is `pooled_log_odds` − κ × the centered log(value_a), and the covariance of α is
    τ² I + `_GRAND_MEAN_SD`².
    """
    offer_count, stratum_count = len(conversion_values), len(period_counts)
    value_offsets = np.log(conversion_values).mean() - np.log(conversion_values)
    equal_revenue_rates = compute_rates(np.array(pooled_log_odds)) * np.exp(value_offsets)
    if equal_revenue_rates.max() < _MAX_PRIOR_RATE:  # beyond it, shift the odds instead
        value_offsets = compute_log_odds(equal_revenue_rates, 1 - equal_revenue_rates)
        value_offsets -= value_offsets.mean()
    drift_prior = DRIFT_PRIOR if max(period_counts) > 1 else {(0.003, 0.003): 1.0}
    kappas = (0, 1) if np.ptp(conversion_values) else (0,)
    offer_precisions = {tau: _build_offer_precision(offer_count, tau) for tau in _OFFER_SD_PRIOR}
    if stratum_count > 1:
        for tau, first in offer_precisions.items():
            difference = _build_offer_precision(offer_count, _REPEAT_SD_RATIO * tau)
            offer_precisions[tau] = np.block(
                [[first + difference, -difference], [-difference, difference]]
            )
    period_precisions = {
        sds: block_diag(*(build_period_precision(count, *sds) for count in period_counts))
        for sds in drift_prior
    }
    row_count = stratum_count * offer_count
    size = row_count + sum(period_counts)
    probabilities, means, precisions = [], [], []
    for kappa, tau, drift_sds in product(kappas, _OFFER_SD_PRIOR, drift_prior):
        precision = np.zeros((size, size))
        precision[:row_count, :row_count] = offer_precisions[tau]
        precision[row_count:, row_count:] = period_precisions[drift_sds]
        probabilities.append(_OFFER_SD_PRIOR[tau] * drift_prior[drift_sds])
        offer_means = np.tile(pooled_log_odds + kappa * value_offsets, stratum_count)
        means.append(np.append(offer_means, np.zeros(sum(period_counts))))
        precisions.append(precision)
    log_priors = np.log(probabilities) + np.linalg.slogdet(np.array(precisions)).logabsdet / 2
    return log_priors, np.array(means), np.array(precisions)


def _build_offer_precision(offer_count: int, sd: float) -> FloatArray:
    """Return the inverse of the covariance `sd`² I + `_GRAND_MEAN_SD`²."""
    shared = _GRAND_MEAN_SD**2 / (sd**2 + offer_count * _GRAND_MEAN_SD**2)
    return (np.eye(offer_count) - shared) / sd**2


def build_period_precision(period_count: int, walk_sd: float, noise_sd: float) -> FloatArray:
    """Return the inverse covariance of b, whose walk goes back from 0 in the latest period."""
    ages = np.arange(period_count)[::-1]
    covariance = walk_sd**2 * np.minimum.outer(ages, ages) + noise_sd**2 * np.eye(period_count)
    return np.linalg.inv(covariance)
