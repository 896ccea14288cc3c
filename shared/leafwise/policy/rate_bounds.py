"""Anytime-valid bounds on a difference of two rates, which need no normal approximation.

In a batch, let two offers have n₁ and n₀ units, of which x₁ and x₀ have an event, and let
h = min(n₁, n₀). If the rates differ by at most d, then for each λ in (0, 1)

    E(λ) = (1 + λ h / n₁)^x₁ × (1 − λ h / n₀)^x₀ × exp(−λ h d)

has a mean of at most 1, whatever the base rate. The product over batches, averaged over a fixed
grid of λ, is a supermartingale, so it ever reaches 1/α with a probability of at most α. The lower
bound is the d at which it equals 1/α.
"""

import numpy as np

from leafwise.core.arrays import FloatArray

_LAMBDAS = 0.9 * 0.7 ** np.arange(25)
# A large λ detects a large ratio of rates from few events, so it has the most weight.
_WEIGHTS = (np.arange(len(_LAMBDAS)) + 4.0) ** -2
_LOG_WEIGHTS = np.log(_WEIGHTS / _WEIGHTS.sum())
_NEWTON_STEP_COUNT = 6


def compute_batch_weights(units: FloatArray) -> FloatArray:
    """Return each batch's weight in the difference that is bounded."""
    return np.asarray(units.min(axis=1))


def compute_lower_bounds(events: FloatArray, units: FloatArray, alpha: float) -> FloatArray:
    """Return, after each batch, a lower bound on the second offer's rate minus the first one's.

    Args:
        events: The units with an event, by (batch, offer). There are two offers.
        units: All units, by (batch, offer). Each count is above 0.
        alpha: The probability that any bound is above the true difference.

    >>> events, units = np.array([[10.0, 35.0]]), np.full((1, 2), 10_000.0)
    >>> compute_lower_bounds(events, units, 0.05).round(4).tolist()
    [0.0006]
    """
    weights = compute_batch_weights(units)
    scores = weights[:, None] / units * [-1, 1]
    log_factors = (events[..., None] * np.log1p(scores[..., None] * _LAMBDAS)).sum(axis=1)
    intercepts = log_factors.cumsum(axis=0) + _LOG_WEIGHTS + np.log(alpha)
    slopes = weights.cumsum()[:, None] * _LAMBDAS
    # The log of the mixture is convex in d, so every Newton iterate is itself a valid bound.
    bounds = (intercepts / slopes).max(axis=1)
    for _ in range(_NEWTON_STEP_COUNT):
        terms = np.exp(intercepts - slopes * bounds[:, None])
        totals = terms.sum(axis=1)
        bounds += np.log(totals) * totals / (terms * slopes).sum(axis=1)
    return np.asarray(np.maximum(bounds, -1.0))
