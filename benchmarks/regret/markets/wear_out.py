"""Markets of three creatives, in which the leader's click rate may fall below the runner-up's."""

from dataclasses import dataclass

import numpy as np
from scipy.special import logit

from leafwise.core.arrays import FloatArray
from markets.synthetic_market import DEFAULT_COVARIATES, SyntheticMarket

STABLE_BATCH_COUNT = 14
SCORED_BATCH_COUNT = 14  # these follow the stable batches
_INITIAL_RATES = (0.030, 0.022, 0.018)
_WORN_OUT_RATE = 0.015


@dataclass(frozen=True, kw_only=True)
class WearOutMarket(SyntheticMarket):
    """A market in which no covariate has an effect. A learner must not read `leader_rates`."""

    leader_rates: FloatArray  # of the first offer, by batch

    def compute_rates(self, contexts: FloatArray, batch: int = 0) -> FloatArray:
        rates = super().compute_rates(contexts, batch)
        rates[:, 0] = self.leader_rates[batch]
        return rates


def build_wear_out_market(decline_batch_count: float, *, has_covariates: bool) -> WearOutMarket:
    """Build a market whose leader declines linearly over `decline_batch_count` batches."""
    batch_count = STABLE_BATCH_COUNT + SCORED_BATCH_COUNT
    progress = (np.arange(batch_count) + 1 - STABLE_BATCH_COUNT) / decline_batch_count
    return WearOutMarket(
        covariates=DEFAULT_COVARIATES[3:6] if has_covariates else (),
        values=np.ones(len(_INITIAL_RATES)),
        baseline=logit(_INITIAL_RATES),
        terms=(),
        cost=0.0,
        batch_size=10_000,
        batch_count=batch_count,
        leader_rates=np.interp(progress, (0, 1), (_INITIAL_RATES[0], _WORN_OUT_RATE)),
    )
