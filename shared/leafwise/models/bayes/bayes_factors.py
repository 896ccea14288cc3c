"""Bayes factors and posterior means of an effect, on a grid of prior scales.

Effect e on offer a's log-odds is β_a = m + d_a, where m ~ N(0, v) is shared by all offers and
d_a ~ N(0, s) is specific to the offer. With the log-likelihood Σ u_a β_a − h_a β_a² / 2, and with
w_a = 1 / (1 + s h_a), U = Σ u_a w_a and H = Σ h_a w_a:

    2 log BF = Σ s u_a² w_a + v U² / (1 + v H) + Σ log w_a − log(1 + v H)
    E[m] = v U / (1 + v H),    E[d_a] = s w_a (u_a − h_a E[m])

A scale is a pair (s, v) = (OFFER_VARIANCES[i], SHARED_VARIANCES[j]). A hyperparameter setting is
a distribution over the scales, around a typical one. The settings' posterior is learned from all
effects together.
"""

from itertools import product
from math import log

import numpy as np

from leafwise.core.arrays import FloatArray
from leafwise.core.jit import compile_kernel

# Prior variances of the effect of a feature with variance 1.
OFFER_VARIANCES = np.array([0.0, 0.05, 0.12, 0.26, 0.6]) ** 2
SHARED_VARIANCES = np.array([0.04, 0.1, 0.22, 0.5]) ** 2
SCALE_COUNT = len(OFFER_VARIANCES) * len(SHARED_VARIANCES)

# The prior probability that each of the four nonzero variances is the typical one.
_TYPICAL_OFFER_VARIANCE_PRIOR = (0.1, 0.25, 0.45, 0.2)
_TYPICAL_SHARED_VARIANCE_PRIOR = (0.35, 0.2, 0.3, 0.15)
_GRID_STEP_SD = 0.42  # of an effect's variance around the typical one, in grid steps
# {probability that an effect differs by offer: prior probability}
_INTERACTION_PROBABILITY_PRIOR = {0.1: 0.08, 0.55: 0.17, 0.95: 0.75}

# For dense effects: {the probability of each of the variances: prior probability}
_DENSE_OFFER_PRIOR = {
    (0.1, 0.9, 0.0, 0.0, 0.0): 0.25,
    (0.0, 0.65, 0.35, 0.0, 0.0): 0.45,
    (0.0, 0.15, 0.8, 0.05, 0.0): 0.3,
}
_DENSE_SHARED_PRIOR = {
    (0.6, 0.4, 0.0, 0.0): 0.25,
    (0.2, 0.55, 0.25, 0.0): 0.35,
    (0.1, 0.3, 0.45, 0.15): 0.4,
}


def build_scale_priors() -> tuple[FloatArray, FloatArray]:
    """Return each hyperparameter setting's prior, and scale probabilities by (setting, scale)."""
    grid = np.arange(len(SHARED_VARIANCES))
    grid_weights = np.exp(-0.5 * ((grid[:, None] - grid) / _GRID_STEP_SD) ** 2)
    grid_weights /= grid_weights.sum(axis=1, keepdims=True)
    setting_priors, scale_probabilities = [], []
    for probability, offer_step, shared_step in product(_INTERACTION_PROBABILITY_PRIOR, grid, grid):
        setting_priors.append(
            _INTERACTION_PROBABILITY_PRIOR[probability]
            * _TYPICAL_OFFER_VARIANCE_PRIOR[offer_step]
            * _TYPICAL_SHARED_VARIANCE_PRIOR[shared_step]
        )
        offer_weights = np.append(1 - probability, probability * grid_weights[offer_step])
        scale_probabilities.append(np.outer(offer_weights, grid_weights[shared_step]).ravel())
    return np.array(setting_priors), np.array(scale_probabilities)


def build_dense_scale_priors() -> tuple[FloatArray, FloatArray]:
    """Return `build_scale_priors` for many effects of nearly one size, as in a ridge regression."""
    offer_weights = np.array(list(_DENSE_OFFER_PRIOR))
    shared_weights = np.array(list(_DENSE_SHARED_PRIOR))
    priors = np.outer(list(_DENSE_OFFER_PRIOR.values()), list(_DENSE_SHARED_PRIOR.values()))
    probabilities = np.einsum("oi,sj->osij", offer_weights, shared_weights)
    return priors.ravel(), probabilities.reshape(priors.size, SCALE_COUNT)


@compile_kernel
def compute_log_bayes_factors(u: FloatArray, h: FloatArray) -> FloatArray:
    """Return log BF by (effect, scale), from gradients `u` and Hessians `h` by (effect, offer).

    2 log BF = Σ s u_a² w_a + v U² / (1 + v H) + Σ log w_a − log(1 + v H), as defined above.
    """
    log_factors = np.empty((len(u), SCALE_COUNT))
    for e in range(len(u)):
        for i in range(len(OFFER_VARIANCES)):
            s = OFFER_VARIANCES[i]
            total_u = total_h = offer_term = 0.0
            w_product = 1.0
            for a in range(u.shape[1]):
                w = 1 / (1 + s * h[e, a])
                total_u += u[e, a] * w
                total_h += h[e, a] * w
                offer_term += s * u[e, a] ** 2 * w
                w_product *= w
                if w_product < 1e-200:  # take the log before the product underflows
                    offer_term += log(w_product)
                    w_product = 1.0
            for j in range(len(SHARED_VARIANCES)):
                v = SHARED_VARIANCES[j]
                shared_w = 1 / (1 + v * total_h)
                log_factors[e, i * len(SHARED_VARIANCES) + j] = (
                    offer_term + v * total_u**2 * shared_w + log(w_product * shared_w)
                ) / 2
    return log_factors


@compile_kernel
def compute_mean_effects(u: FloatArray, h: FloatArray, weights: FloatArray) -> FloatArray:
    """Return Σ_scale weight × E[β_a] by (effect, offer), where E[β_a] = w_a (E[m] + s u_a).

    Args:
        u: Gradients by (effect, offer).
        h: Hessians by (effect, offer).
        weights: By (effect, scale).
    """
    means = np.zeros(u.shape)
    for e in range(len(u)):
        for i in range(len(OFFER_VARIANCES)):
            s = OFFER_VARIANCES[i]
            total_u = total_h = total_weight = m = 0.0
            for a in range(u.shape[1]):
                w = 1 / (1 + s * h[e, a])
                total_u += u[e, a] * w
                total_h += h[e, a] * w
            for j in range(len(SHARED_VARIANCES)):
                v = SHARED_VARIANCES[j]
                weight = weights[e, i * len(SHARED_VARIANCES) + j]
                total_weight += weight
                m += weight * v * total_u / (1 + v * total_h)
            for a in range(u.shape[1]):
                means[e, a] += (m + total_weight * s * u[e, a]) / (1 + s * h[e, a])
    return means


def normalize_log_weights(log_weights: FloatArray) -> tuple[FloatArray, float]:
    """Return the softmax and the log-sum-exp of `log_weights`."""
    max_log_weight = float(log_weights.max())
    weights = np.exp(log_weights - max_log_weight)
    total = float(weights.sum())
    return weights / total, max_log_weight + log(total)
