"""A policy for buying ads, where no offer cannot be delivered and only the gain over it counts."""

from msgspec.structs import replace

from leafwise.policy.policy import Policy
from leafwise.segmentation.rewards import compute_expected_profits
from leafwise.segmentation.segments import Arm


def subtract_no_offer_arm(policy: Policy) -> Policy:
    """Return `policy` without a no-offer arm, whose profit is added to each offer's cost.

    Audiences then compete on what an ad adds, and the offers share all the uniform exploration.
    """
    experiment, fit = policy.experiment, policy.fit
    if not experiment.has_no_offer_arm and all(s.no_offer_arm is None for s in fit.segments):
        return policy
    baselines = compute_expected_profits(experiment, fit)[:, -1].tolist()
    index_by_key: dict[tuple[int, int | None], int] = {}  # segments may share both arms
    arms: list[Arm] = []
    segments = []
    for segment, baseline in zip(fit.segments, baselines, strict=True):
        keys = [(arm, segment.no_offer_arm) for arm in segment.arms]
        for key, default_cost in zip(keys, experiment.impression_costs, strict=True):
            if key not in index_by_key:
                index_by_key[key] = len(arms)
                arms.append(_add_cost(fit.arms[key[0]], default_cost, baseline))
        indices = tuple(index_by_key[key] for key in keys)
        segments.append(replace(segment, arms=indices, no_offer_arm=None))
    return Policy(
        experiment.model_copy(update={"measure_no_offer": False}),
        replace(fit, segments=tuple(segments), arms=tuple(arms)),
        batch=policy.batch,
        salt=policy.salt,
        finished=policy.finished,
        source_batch=policy.source_batch,
    )


def _add_cost(arm: Arm, default_cost: float, baseline: float) -> Arm:
    """Return `arm` with its reward lowered by `baseline`."""
    trial_cost = arm.get_cost(default_cost) + baseline / arm.relative_trials
    return replace(arm, cost=trial_cost / arm.impressions, uncosted_share=0.0)
