"""The binomial likelihood of the cells, as a function of their log-odds.

A cell with n units, y conversions and odds o has the rate p = o / (1 + o), and

    log-likelihood = y log o − n log(1 + o),    gradient = y − n p,    Hessian = n p (1 − p).

Throughout this package, "Hessian" is the negated second derivative, so it is positive.
"""

import numpy as np
from numpy.typing import NDArray

from leafwise.core.arrays import FloatArray, IntArray
from leafwise.core.jit import compile_kernel
from leafwise.models.bayes.binning import BinnedCounts
from leafwise.models.bayes.kernels import GRADIENT, HESSIAN, GradientHessianArray

_MAX_LOG_ODDS = 30.0

RARE_EVENT_RATE = 1e-3
"""At this rate the likelihood is nearly Poisson, and the log-odds are a log link."""


def compute_rates(log_odds: FloatArray) -> FloatArray:
    """Return the inverse logit of `log_odds`."""
    odds = np.exp(log_odds.clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS))
    return np.asarray(odds / (1 + odds))


def compute_log_odds(conversions: FloatArray, failures: FloatArray) -> FloatArray:
    """Return log(`conversions` / `failures`), kept finite where either is 0."""
    return np.log(np.maximum(conversions, 1e-100) / np.maximum(failures, 1e-100))


def compute_derivatives(cells: BinnedCounts, *log_odds_terms: FloatArray) -> GradientHessianArray:
    """Return each cell's gradient and Hessian at the sum of `log_odds_terms`."""
    return _compute_cell_derivatives(_compute_odds(log_odds_terms), cells.units, cells.conversions)


def compute_log_likelihood(cells: BinnedCounts, *log_odds_terms: FloatArray) -> float:
    """Return the log-likelihood at the sum of `log_odds_terms`, profiled over offer intercepts.

    Profiling makes the result depend only on differences between contexts.
    """
    odds = _compute_odds(log_odds_terms)
    return _compute_profile_log_likelihood(
        odds,
        np.log(odds),
        np.log(1 + odds),
        cells.offer,
        cells.units,
        cells.conversions,
        cells.offer_count,
    )


def _compute_odds(log_odds_terms: tuple[FloatArray, ...]) -> NDArray[np.float32]:
    """Return exp(Σ `log_odds_terms`) in float32, where exp and log are several times faster."""
    total = log_odds_terms[0].astype(np.float32)
    for term in log_odds_terms[1:]:
        total += term
    return np.exp(total.clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS, out=total), out=total)


@compile_kernel
def _compute_cell_derivatives(
    odds: NDArray[np.float32], units: FloatArray, conversions: FloatArray
) -> GradientHessianArray:
    derivatives = np.empty((len(odds), 2))
    for cell in range(len(odds)):
        failure_rate = 1 / (1 + np.float64(odds[cell]))
        expected_conversions = units[cell] * odds[cell] * failure_rate
        derivatives[cell, GRADIENT] = conversions[cell] - expected_conversions
        derivatives[cell, HESSIAN] = expected_conversions * failure_rate
    return derivatives


@compile_kernel
def _compute_profile_log_likelihood(
    odds: NDArray[np.float32],
    log_odds: NDArray[np.float32],
    log1p_odds: NDArray[np.float32],
    offer: IntArray,
    units: FloatArray,
    conversions: FloatArray,
    offer_count: int,
) -> float:
    """Return Σ_i (y_i log o_i − n_i log(1 + o_i)) + Σ_a gradient_a² / (2 hessian_a).

    Cell i has the odds o_i. The second sum is the gain of a Newton step on each offer a's
    intercept; the Hessians start at 1, as a ridge penalty.
    """
    gradient = np.zeros(offer_count)
    hessian = np.ones(offer_count)
    total = 0.0
    for i in range(len(odds)):
        o = np.float64(odds[i])
        total += conversions[i] * log_odds[i]
        # float32 cannot represent 1 + o for a small o, so use the Taylor series of log(1 + o).
        total -= units[i] * (log1p_odds[i] if o > 0.02 else o * (1 - o * (1 / 2 - o / 3)))
        gradient[offer[i]] += conversions[i] - units[i] * o / (1 + o)
        hessian[offer[i]] += units[i] * o / (1 + o) ** 2
    for a in range(offer_count):
        total += gradient[a] ** 2 / hessian[a] / 2
    return total
