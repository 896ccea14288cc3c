"""Design effects, against a jackknife that deletes each cluster and recomputes the estimate."""

import numpy as np
import pytest
from scipy.stats import norm, t

from leafwise.data.moments import Moments
from leafwise.statistics.clustering import ClusterJackknife, combine_errors

COEFFICIENTS = np.array([0.25, -1.0, 0.75])


def make_moments(amounts):
    return Moments(np.ones(len(amounts)), np.ones(len(amounts)), amounts, amounts**2)


@pytest.fixture
def clustered_sample():
    """Return the amount, group and cluster of observations whose clusters differ in size."""
    rng = np.random.default_rng(0)
    clusters = np.minimum(rng.geometric(0.05, 3000), 255)
    groups = rng.integers(3, size=len(clusters))
    amounts = rng.normal(size=(256, 3))[clusters, groups] + rng.normal(size=len(clusters))
    return amounts, groups, clusters


@pytest.mark.parametrize("is_difference", [True, False])
def test_design_effect_matches_plain_jackknife(clustered_sample, is_difference):
    amounts, groups, clusters = clustered_sample

    def compute_estimate(mask):
        return COEFFICIENTS @ [amounts[mask & (groups == group)].mean() for group in range(3)]

    changes = np.array([compute_estimate(clusters != cluster) for cluster in set(clusters)])
    changes -= compute_estimate(True)
    k = (changes**2).sum() ** 2 / (changes**4).sum()
    degrees_of_freedom = 3 * k - 2 if is_difference else k
    variance = (changes**2).sum() * (t.ppf(0.975, degrees_of_freedom) / norm.ppf(0.975)) ** 2
    independent_variance = COEFFICIENTS**2 @ [
        amounts[groups == group].var(ddof=1) / (groups == group).sum() for group in range(3)
    ]
    jackknife = ClusterJackknife(make_moments(amounts), clusters, (groups, 3))
    errors = jackknife.compute_errors(COEFFICIENTS)
    design_effect = errors.compute_design_effect(is_difference=is_difference)
    assert design_effect == pytest.approx(variance / independent_variance)
    assert design_effect > 5


def test_combined_errors_equal_joint_errors(clustered_sample):
    amounts, groups, clusters = clustered_sample
    parts = [
        ClusterJackknife(make_moments(amounts[mask]), clusters[mask]).compute_errors()
        for mask in (groups == group for group in range(3))
    ]
    jackknife = ClusterJackknife(make_moments(amounts), clusters, (groups, 3))
    assert combine_errors(parts, COEFFICIENTS).compute_design_effect() == pytest.approx(
        jackknife.compute_errors(COEFFICIENTS).compute_design_effect()
    )


def test_deviation_design_effects_equal_those_of_contrasts(clustered_sample):
    amounts, groups, clusters = clustered_sample
    jackknife = ClusterJackknife(make_moments(amounts), clusters - 10, (groups, 3))
    contrasts = np.eye(3) - np.bincount(groups) / len(groups)
    assert jackknife.compute_deviation_design_effects(0.001) == pytest.approx(
        [jackknife.compute_errors(row).compute_design_effect(0.001) for row in contrasts]
    )


@pytest.mark.parametrize(
    ("clusters", "expected"),
    [
        (None, 1),
        (np.full(100, -1), 1),
        (np.arange(100) // 2, 1),  # each cluster's amounts cancel, which must not lower a variance
        (np.full(100, 7), 100),
    ],
    ids=["no clusters", "independent rows", "negative correlation", "one cluster"],
)
def test_design_effect_of_degenerate_clusters(clusters, expected):
    jackknife = ClusterJackknife(make_moments(np.arange(100.0) % 2), clusters)
    assert jackknife.compute_errors().compute_design_effect() == pytest.approx(expected)
