"""The parts of a report that depend on the spec's `objective`."""

from typing import Protocol

import numpy as np

from leafwise.core.arrays import BoolArray, FloatArray
from leafwise.data.counts import Counts
from leafwise.experiment import Experiment
from leafwise.models import fit_model
from leafwise.policy import Policy
from leafwise.policy.design_shares import get_randomized_mask
from leafwise.policy.thompson_strategy import ThompsonStrategy
from leafwise.reporting.baselines import (
    BaselineComparison,
    BaselineComparisons,
    OracleComparison,
    compare_baselines,
)
from leafwise.reporting.best_offer import (
    OfferRanking,
    estimate_selected_offer_effects,
)
from leafwise.reporting.checks import (
    CheckResult,
    check_covariate_balance,
    check_drift,
    check_sample_ratio,
)
from leafwise.reporting.dataset import AnalysisDataset, select_best_offers
from leafwise.reporting.effects import (
    SegmentEffect,
    TreatmentEffect,
    estimate_average_effects,
    estimate_segment_effects,
)
from leafwise.reporting.money import has_info_value, remove_info_value
from leafwise.reporting.off_policy import OffPolicyEvaluation, evaluate_policy
from leafwise.reporting.outcome_table import OutcomeMetric
from leafwise.segmentation.rewards import compute_expected_profits
from leafwise.segmentation.segments import Segmentation

_NOT_APPLICABLE_REASON = "`objective: best_offer` does not maximize profit during the experiment"


class ObjectiveAnalysis(Protocol):
    """The findings of one objective.

    Attributes:
        fit: The fit that the findings describe.
        ranking: The offers' posteriors, if the objective selects one offer and has data.
        expected_loss: The loss per unit of committing now; None without data.
        probability_best: By (segment, offer); None without data.
    """

    fit: Segmentation
    ranking: OfferRanking | None
    expected_loss: float | None
    probability_best: FloatArray | None

    def get_randomized_mask(self, counts: Counts) -> BoolArray:
        """Return the rows of `counts` on which offers can be compared."""

    def compute_expected_loss(self, experiment: Experiment) -> float | None:
        """Return `expected_loss` under the offers' values in `experiment`."""

    def run_checks(self) -> list[CheckResult]:
        """Run the data quality checks that need only the counts."""

    def estimate_effects(self, counts: Counts, outcome: OutcomeMetric) -> list[TreatmentEffect]:
        """Compare offers on `outcome`. `counts` are observations, of any goal."""

    def estimate_segment_effects(self, outcome: OutcomeMetric) -> list[SegmentEffect]:
        """Compare offers on `outcome` within each segment."""

    def compare_baselines(self) -> BaselineComparisons:
        """Compare the campaign's profit with that of the baseline policies."""

    def estimate_policy_value(self) -> OffPolicyEvaluation:
        """Estimate the profit per unit of the current policy."""


class ProfitAnalysis:
    """The analysis of `objective: profit`."""

    def __init__(self, dataset: AnalysisDataset, policy: Policy, final: bool) -> None:
        self.fit = policy.fit
        self.ranking: OfferRanking | None = None
        strategy = ThompsonStrategy(dataset.experiment, policy.fit)
        loss, probability_best = strategy.estimate_loss_and_best_probabilities()
        self.probability_best: FloatArray | None = probability_best
        self.expected_loss: float | None = loss
        self._dataset = dataset
        self._finished = policy.finished
        self._final = final

    def get_randomized_mask(self, counts: Counts) -> BoolArray:
        return counts.randomized

    def compute_expected_loss(self, experiment: Experiment) -> float | None:
        return ThompsonStrategy(experiment, self.fit).compute_expected_loss()

    def run_checks(self) -> list[CheckResult]:
        return [
            check_sample_ratio(self._dataset),
            check_covariate_balance(self._dataset),
            check_drift(self._dataset),
        ]

    def estimate_effects(self, counts: Counts, outcome: OutcomeMetric) -> list[TreatmentEffect]:
        return estimate_average_effects(
            self._dataset.experiment, counts, outcome, final=self._final
        )

    def estimate_segment_effects(self, outcome: OutcomeMetric) -> list[SegmentEffect]:
        return estimate_segment_effects(self._dataset, outcome, final=self._final)

    def compare_baselines(self) -> BaselineComparisons:
        return compare_baselines(self._dataset, self.fit, final=self._final)

    def estimate_policy_value(self) -> OffPolicyEvaluation:
        return evaluate_policy(self._dataset, finished=self._finished)


class BestOfferAnalysis:
    """The analysis of `objective: best_offer`."""

    def __init__(self, dataset: AnalysisDataset, policy: Policy) -> None:
        experiment = dataset.experiment
        # Stopping would refit first. Once finished, the policy's fit selects the served offer.
        self.fit = policy.fit if policy.finished else fit_model(experiment, dataset.training_trials)
        self.ranking = OfferRanking.from_fit(experiment, self.fit)
        self.expected_loss = self.ranking.expected_loss if self.ranking else None
        self.probability_best = self.ranking.probability_best[None] if self.ranking else None
        self._dataset = dataset

    def get_randomized_mask(self, counts: Counts) -> BoolArray:
        return get_randomized_mask(counts)

    def compute_expected_loss(self, experiment: Experiment) -> float | None:
        ranking = OfferRanking.from_fit(experiment, self.fit)
        return ranking.expected_loss if ranking else None

    def run_checks(self) -> list[CheckResult]:
        return [
            check_sample_ratio(self._dataset, has_adaptive_shares=True),
            check_covariate_balance(self._dataset),
        ]

    def estimate_effects(self, counts: Counts, outcome: OutcomeMetric) -> list[TreatmentEffect]:
        return estimate_selected_offer_effects(
            self._dataset.experiment, counts, outcome, self.ranking
        )

    def estimate_segment_effects(self, outcome: OutcomeMetric) -> list[SegmentEffect]:
        return []

    def compare_baselines(self) -> BaselineComparisons:
        return BaselineComparisons(
            form="bought" if self._dataset.is_audience_targeted else "answered",
            scientist=BaselineComparison(reason=_NOT_APPLICABLE_REASON),
            marketer=BaselineComparison(reason=_NOT_APPLICABLE_REASON),
            oracle=OracleComparison(reason=_NOT_APPLICABLE_REASON),
        )

    def estimate_policy_value(self) -> OffPolicyEvaluation:
        return OffPolicyEvaluation(reason=_NOT_APPLICABLE_REASON)


def create_analysis(dataset: AnalysisDataset, policy: Policy, *, final: bool) -> ObjectiveAnalysis:
    """Return the analysis for the spec's `objective`. `policy` is the current policy."""
    if dataset.experiment.is_best_offer:
        return BestOfferAnalysis(dataset, policy)
    return ProfitAnalysis(dataset, policy, final)


def compute_expected_profit_loss(
    dataset: AnalysisDataset, analysis: ObjectiveAnalysis
) -> float | None:
    """Return the money per trial that committing to the model's best offers is expected to lose."""
    if analysis.expected_loss is None or not has_info_value(dataset.experiment):
        return analysis.expected_loss
    experiment, fit = remove_info_value(dataset.experiment), analysis.fit
    profits = compute_expected_profits(experiment, fit)
    # The model may prefer another offer than the one that earns the most money.
    best, selected = (
        profits[np.arange(len(profits)), select_best_offers(spec, fit)]
        for spec in (experiment, dataset.experiment)
    )
    shortfall = (best - selected) @ [segment.share for segment in fit.segments]
    return (analysis.compute_expected_loss(experiment) or 0.0) + float(shortfall)
