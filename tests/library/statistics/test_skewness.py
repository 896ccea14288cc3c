"""The error rates of the test of mean amounts, with lognormal amounts."""

from dataclasses import replace

import numpy as np
import pytest

from leafwise.data.moments import Moments
from leafwise.statistics.hypothesis_tests import estimate_mean_difference
from leafwise.statistics.skewness import estimate_third_cumulants

REPLICATION_COUNT = 600


def simulate_estimates(units, rates, means, sigma, replication_count=REPLICATION_COUNT):
    """Return the estimates that have a test, with the correction and without it."""
    rng = np.random.default_rng(0)
    corrected, uncorrected = [], []
    for _ in range(replication_count):
        conversions = rng.binomial(units, rates)
        amounts = [
            mean * rng.lognormal(-(sigma**2) / 2, sigma, count)
            for mean, count in zip(means, conversions, strict=True)
        ]
        sums = np.array([[sample.sum(), sample @ sample] for sample in amounts]).T
        moments = Moments(np.array(units, float), conversions.astype(float), *sums)
        skewed = replace(moments, third_cumulant=estimate_third_cumulants(moments, np.arange(2)))
        if conversions.min() >= 10:
            corrected.append(estimate_mean_difference(skewed[None], 1000))
            uncorrected.append(estimate_mean_difference(moments[None], 1000))
    return corrected, uncorrected


def compute_rejection_rate(estimates):
    return np.mean([estimate.p_value <= 0.05 for estimate in estimates])


@pytest.mark.parametrize("sigma", [1.0, 1.5])
@pytest.mark.parametrize(
    ("units", "rates", "means"),
    [((2000, 2000), (0.1, 0.01), (20, 200)), ((9000, 1000), (0.03, 0.03), (50, 50))],
    ids=["few large orders", "10/90 split"],
)
def test_true_null_is_rejected_at_most_at_nominal_rate(units, rates, means, sigma):
    corrected, uncorrected = simulate_estimates(units, rates, means, sigma)
    assert compute_rejection_rate(corrected) <= 0.065 < compute_rejection_rate(uncorrected)
    for estimate in corrected:
        assert (estimate.p_value > 0.05) == (estimate.low < 0 < estimate.high)


def test_correction_keeps_power_under_even_split():
    corrected, uncorrected = simulate_estimates((10_000,) * 2, (0.05,) * 2, (50, 70), 1.0, 200)
    assert compute_rejection_rate(corrected) > compute_rejection_rate(uncorrected) - 0.02 > 0.8
