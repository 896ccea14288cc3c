"""leafwise as a learner of the benchmark."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl

import leafwise
from leafwise.core.arrays import FloatArray
from leafwise.segmentation.segments import assign_segments
from leafwise.simulation.method_comparison import POLICY_FACTORIES
from markets.shops import ShopMarket
from markets.synthetic_market import SyntheticMarket
from reference_baselines import BaselineLearner
from runner import TrialLog

_START_TIME = datetime(2027, 1, 1, tzinfo=UTC)


@dataclass
class LeafwiseLearner(BaselineLearner):
    """Fits `model` to the counts, with default settings."""

    model: str = "bayes"

    def fit(self, counts: TrialLog) -> None:
        create_policy = POLICY_FACTORIES[self.model]
        self.policy = create_policy(self.market.experiment, counts, int(counts.batch.max()) + 1)

    def predict_probabilities(self, contexts: FloatArray) -> FloatArray:
        covariates = self.market.experiment.covariates
        segments = assign_segments(self.policy.fit.tree, covariates, contexts)
        return np.array(self.policy.exploit_probabilities)[segments]


@dataclass
class LeafwiseShopLearner(LeafwiseLearner):
    """Calls `leafwise.fit` on a frame that has the market's amounts and times."""

    market: ShopMarket
    open_windows: str = "learn"

    def fit(self, counts: TrialLog) -> None:
        market, options = self.market, {}
        experiment = market.experiment.with_model(self.model)
        experiment = experiment.model_copy(update={"open_windows": self.open_windows})
        frame = build_frame(market, counts)
        if market.has_amounts:
            frame = frame.with_columns(value=counts.value)
        if market.median_delays is not None:
            frame = add_time_columns(frame, counts)
            options["as_of"] = to_datetime(counts.batch.max() + 1)
        self.policy = leafwise.fit(experiment, frame, **options)


def build_frame(market: SyntheticMarket, log: TrialLog) -> pl.DataFrame:
    """Return the units of `log` as a user holds them, without amounts or times."""
    covariates = {
        covariate.name: pl.Series(covariate.levels).gather(column.astype(int))
        if covariate.levels
        else column
        for covariate, column in zip(market.covariates, log.covariates.T, strict=True)
    }
    return pl.DataFrame(covariates).with_columns(
        offer=pl.Series(market.experiment.offer_names).gather(log.offer),
        converted=log.conversions.astype(int),
        batch=log.batch,
        probability=log.probability,
        randomized=log.randomized,
    )


def add_time_columns(frame: pl.DataFrame, log: TrialLog) -> pl.DataFrame:
    """Add the `decided_at` and `converted_at` of `log`, in which a batch is a day."""
    for name in ("decided_at", "converted_at"):
        microseconds = (_START_TIME.timestamp() + getattr(log, name) * 86_400) * 1e6
        column = pl.Series(name, microseconds, nan_to_null=True).cast(pl.Int64)
        frame = frame.with_columns(column.cast(pl.Datetime("us", "UTC")))
    return frame


def to_datetime(day: float) -> datetime:
    return _START_TIME + timedelta(days=float(day))
