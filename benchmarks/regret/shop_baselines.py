"""The baselines for `ShopMarket`. Each counts a conversion that has not arrived yet as none."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from leafwise.core.arrays import FloatArray, IntArray
from leafwise.data.counts import Counts
from library_baselines import LightGbmLearner
from markets.shops import ShopMarket
from reference_baselines import (
    BaselineLearner,
    LogisticLearner,
    encode_contexts,
    select_best_actions,
)
from runner import Learner


@dataclass
class HurdleLearner(BaselineLearner):
    """Ridge logistic regression for the rate, times ridge regression for the log amount."""

    market: ShopMarket

    def fit(self, counts: Counts) -> None:
        self.rate_model = LogisticLearner(self.market, self.rng)
        self.rate_model.fit(counts)
        if not self.market.has_amounts:
            return
        orders, offer_count = counts.filter_rows(counts.conversions > 0), len(self.market.values)
        features = self._build_features(orders.covariates, orders.offer)
        slope_count = features.shape[1] // (offer_count + 1) - 1
        offer_sds = np.r_[1.0, np.full(slope_count, 0.08)]
        prior_sds = np.r_[100.0, np.full(slope_count, 0.2), np.tile(offer_sds, offer_count)]
        log_amounts = np.log(orders.value)
        penalty = np.diag(log_amounts.var() / prior_sds**2)
        self.weights = np.linalg.solve(features.T @ features + penalty, features.T @ log_amounts)
        self.smearing_factor = np.exp(log_amounts - features @ self.weights).mean()

    def _build_features(self, contexts: FloatArray, offers: IntArray) -> FloatArray:
        shared = encode_contexts(self.market, contexts)
        indices = range(len(self.market.values))
        return np.hstack([shared, *(shared * (offers == index)[:, None] for index in indices)])

    def predict_probabilities(self, contexts: FloatArray) -> FloatArray:
        rates = expit(self.rate_model.build_features(contexts) @ self.rate_model.draws[0].T)
        if not self.market.has_amounts:
            return select_best_actions(self.market, rates)
        log_amounts = [
            self._build_features(contexts, np.full(len(contexts), offer)) @ self.weights
            for offer in range(len(self.market.values))
        ]
        revenues = rates * np.exp(np.column_stack(log_amounts)) * self.smearing_factor
        return select_best_actions(replace(self.market, values=self.market.margins), revenues)


@dataclass
class MeanAmountLightGbmLearner(LightGbmLearner):
    """LightGBM for the rate, times each offer's mean amount, shrunk by one overall mean."""

    market: ShopMarket

    def fit(self, counts: Counts) -> None:
        if self.market.has_amounts:
            totals, sizes = (
                counts.sum_by_offer(measure, len(self.market.values))
                for measure in (counts.value, counts.conversions)
            )
            amounts = (totals + totals.sum() / sizes.sum()) / (sizes + 1)
            self.market = replace(self.market, values=self.market.margins * amounts)
        super().fit(counts)


class ProfitRegressionLearner:
    """A linear learner whose reward is the gross profit, in units of a typical conversion's."""

    def __init__(
        self, learner_class: type[BaselineLearner], market: ShopMarket, rng: np.random.Generator
    ) -> None:
        scale = market.values.mean()
        self._reward_factors = market.margins / scale
        scaled_market = replace(market, values=np.full(len(market.values), scale))
        self._learner: Learner = learner_class(scaled_market, rng)

    def fit(self, counts: Counts) -> None:
        rewards = counts.value * self._reward_factors[counts.offer]
        self._learner.fit(replace(counts, conversions=rewards))

    def predict_probabilities(self, contexts: FloatArray) -> FloatArray:
        return self._learner.predict_probabilities(contexts)
