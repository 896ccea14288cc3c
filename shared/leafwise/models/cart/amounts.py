"""Each offer's mean amount, for a model that does not let amounts differ by segment."""

from typing import NamedTuple, Self

import numpy as np
from msgspec.structs import replace

from leafwise.core.arrays import FloatArray
from leafwise.data.counts import Counts
from leafwise.experiment import Experiment
from leafwise.segmentation.segments import Arm

_PRIOR_CONVERSION_COUNT = 2.0  # the weight of the overall mean in each offer's
_MIN_AMOUNT = 1e-9  # a conversion's value must be positive, also if refunds exceed the orders
_MAX_RELATIVE_VARIANCE = (
    10.0  # of a mean amount; at `_MIN_AMOUNT`, it would overflow the quadrature
)


class OfferAmounts(NamedTuple):
    """The posterior of each offer's mean amount per converted trial."""

    means: FloatArray
    relative_variances: FloatArray  # squared coefficients of variation

    @classmethod
    def from_counts(cls, experiment: Experiment, counts: Counts) -> Self | None:
        """Estimate from capped `counts`. Return None if the spec or `counts` has no amounts."""
        if not (experiment.uses_amounts and counts.valued_conversions.any()):
            return None
        sizes, totals, squares = (
            counts.sum_by_offer(measure, len(experiment.offers))
            for measure in (counts.valued_conversions, counts.value, counts.value_squared)
        )
        weights = sizes + _PRIOR_CONVERSION_COUNT
        prior_total = _PRIOR_CONVERSION_COUNT * totals.sum() / sizes.sum()
        means = np.maximum((totals + prior_total) / weights, _MIN_AMOUNT)
        # The prior is that an amount's standard deviation equals its mean. Totals, whose
        # `value_squared` is NaN, leave it so.
        deviations = np.maximum(squares - 2 * means * totals + sizes * means**2, 0.0) / means**2
        dispersions = (np.where(np.isnan(squares), sizes, deviations) + 1) / (sizes + 1)
        return cls(means, np.minimum(dispersions / weights, _MAX_RELATIVE_VARIANCE))

    def add_to_arm(self, arm: Arm, offer: int) -> Arm:
        """Return `arm` with the amount of `offer`."""
        variance = float(self.relative_variances[offer])
        return replace(arm, amount=float(self.means[offer]), amount_variance=variance)
