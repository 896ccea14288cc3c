"""A check of successive draws under a growing `exclude`."""

from collections import Counter
from math import perm

from scipy.stats import chi2


def assert_rotation_follows_probabilities(decide, unit_ids, offer_count, draw_count=3):
    """Assert that each sequence of offers is as frequent as the product of its probabilities.

    Args:
        decide: Maps a list of (unit id, excluded offers) to a list of (offer, probability).
        unit_ids: The units to draw for.
        offer_count: The number of offers, each of which must have a probability above 0.
        draw_count: The number of draws per unit. Each excludes the unit's earlier offers.
    """
    sequences = [((), 1.0)] * len(unit_ids)
    for _ in range(draw_count):
        requests = list(zip(unit_ids, (offers for offers, _ in sequences), strict=True))
        sequences = [
            ((*offers, offer), joint_probability * probability)
            for (offers, joint_probability), (offer, probability) in zip(
                sequences, decide(requests), strict=True
            )
        ]
    counts = Counter(sequences)
    assert len(counts) == perm(offer_count, draw_count)
    statistic = sum(
        (count - len(unit_ids) * probability) ** 2 / (len(unit_ids) * probability)
        for (_, probability), count in counts.items()
    )
    assert chi2.sf(statistic, len(counts) - 1) > 1e-3
