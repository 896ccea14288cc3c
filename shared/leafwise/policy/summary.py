"""Summaries of a policy's segments and posteriors, for the API and the report."""

from pydantic import BaseModel

from leafwise.core.arrays import FloatArray
from leafwise.experiment.spec import NO_OFFER_NAME
from leafwise.policy.policy import Policy
from leafwise.segmentation.segments import Arm


class SegmentOfferSummary(BaseModel):
    name: str
    alpha: float  # with `beta`, the posterior of a shown trial's conversion rate
    beta: float
    impressions_per_trial: float = 1.0
    relative_trials: float = 1.0  # a unit's trials under this offer, over the segment's mean
    amount: float | None = None  # under `outcome: value`, the mean amount of a converted trial
    probability: float  # that a new unit of the segment gets this offer, including exploration
    probability_best: float | None = None  # from the unscaled posteriors; only in a report


class SegmentSummary(BaseModel):
    id: int
    rule: str
    share: float
    offers: list[SegmentOfferSummary]
    no_offer_probability: float
    no_offer: SegmentOfferSummary | None = None  # None unless no offer is measured


def summarize_segments(
    policy: Policy, probability_best: FloatArray | None = None
) -> list[SegmentSummary]:
    """Summarize each segment of `policy`. `probability_best` is indexed by (segment, offer)."""
    arms, names = policy.fit.arms, policy.experiment.offer_names
    probabilities = policy.compute_segment_probabilities().tolist()
    summaries = []
    for index, segment in enumerate(policy.fit.segments):
        *offer_probabilities, no_offer_probability = probabilities[index]
        offers = [
            _summarize_arm(name, arms[arm], probability)
            for name, arm, probability in zip(names, segment.arms, offer_probabilities, strict=True)
        ]
        no_offer = None
        if segment.no_offer_arm is not None:
            no_offer = _summarize_arm(
                NO_OFFER_NAME, arms[segment.no_offer_arm], no_offer_probability
            )
        summaries.append(
            SegmentSummary(
                id=index,
                rule=segment.rule,
                share=segment.share,
                offers=offers,
                no_offer_probability=no_offer_probability,
                no_offer=no_offer,
            )
        )
    if probability_best is not None:
        for summary, row in zip(summaries, probability_best.tolist(), strict=False):
            for offer, probability in zip(summary.offers, row, strict=True):
                offer.probability_best = probability
            if summary.no_offer:
                summary.no_offer.probability_best = max(1 - sum(row), 0.0)
    return summaries


def _summarize_arm(name: str, arm: Arm, probability: float) -> SegmentOfferSummary:
    return SegmentOfferSummary(
        name=name,
        alpha=arm.alpha,
        beta=arm.beta,
        impressions_per_trial=arm.impressions,
        relative_trials=arm.relative_trials,
        amount=arm.amount,
        probability=probability,
    )
