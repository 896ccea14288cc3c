"""A fitted model: a tree of segments, and a posterior per segment and offer."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from leafwise.core.arrays import BoolArray, FloatArray, IntArray
from leafwise.experiment import Covariate, Experiment

NOT_MISSING_THRESHOLD = sys.float_info.max  # as `Split.below`, selects every nonmissing number
UNSEGMENTED_RULE = "everyone"  # the `rule` of a segment that has no condition


class Split(Struct, frozen=True, omit_defaults=True):
    """A condition on one covariate. Each branch is another split, or a segment index."""

    covariate: str
    yes: Split | int
    no: Split | int
    missing: bool  # whether a missing value takes the `yes` branch
    below: float | None = None  # for a number, the condition is value < below
    among: tuple[str, ...] = ()  # for a factor, the condition is value in among


class Arm(Struct, frozen=True, omit_defaults=True):
    """An offer in an audience, with a Beta posterior for a shown trial's conversion rate."""

    alpha: float = 1.0
    beta: float = 1.0
    cost: float | None = None  # the mean reported cost of an impression; None if none was reported
    impressions: float = 1.0  # per trial
    uncosted_share: float = 0.0  # of the impressions, to which `cost` does not apply
    relative_trials: float = 1.0  # a unit's trials under this offer, over the segment's mean
    amount: float | None = None  # under `outcome: value`, the mean amount of a converted trial
    # These two are squared coefficients of variation.
    amount_variance: float = 0.0  # of the posterior of `amount`
    projection_variance: float = 0.0  # of the rate, from the conversions that are still to come

    @property
    def rate(self) -> float | None:
        """The posterior mean; None for the uniform prior, whose mean must not be used for bids."""
        return None if self.alpha == self.beta == 1 else self.alpha / (self.alpha + self.beta)

    @property
    def rate_per_impression(self) -> float | None:
        """The expected conversions per impression, which is what a bidder pays for."""
        return None if (rate := self.rate) is None else rate / self.impressions

    def get_cost(self, default_cost: float) -> float:
        """Return the cost of a trial. An impression with no reported cost has `default_cost`."""
        if self.cost is None:
            return self.impressions * default_cost
        return self.impressions * (self.cost + self.uncosted_share * (default_cost - self.cost))


class Segment(Struct, frozen=True, omit_defaults=True):
    """A subpopulation whose units all have the same arms."""

    rule: str
    share: float  # of the population
    arms: tuple[int, ...]  # arm index per offer; segments can share an arm
    no_offer_arm: int | None = None  # None if no offer is not measured, and so is worth 0


class OutcomePosterior(Struct, frozen=True):
    """Under `objective: best_offer`: each offer's outcome per unit, before its value and cost."""

    means: list[float]
    sds: list[float]
    s2: list[float]  # the variance of one unit's outcome
    # `design: elimination` uses the next three fields.
    units: list[float]
    sample_means: list[float]
    in_play: list[bool]  # False for an eliminated offer


class DelayCurve(Struct, frozen=True):
    """When an offer's conversions become visible, and its rate once all of them have."""

    ages: list[float]  # in seconds since a trial began, up to `window`
    visible_shares: list[float]  # of the conversions, by each age
    observed_rate: float  # over the offer's shown trials, mature and pending
    projected_rate: float  # of the same trials, when all are mature
    projected_low: float  # a 95% posterior interval
    projected_high: float
    pending_trials: float


class OfferChange(Struct, frozen=True):
    """An offer's conversion rate has changed, relative to those of the other offers."""

    offer: int
    batch: int  # the most probable first batch after the change
    odds_ratio: float  # of the latest batch to those before the change
    probability: float


class Segmentation(Struct, frozen=True, omit_defaults=True):
    """A fitted model."""

    tree: Split | int
    segments: tuple[Segment, ...]
    arms: tuple[Arm, ...]
    caveat: str | None = None  # why the segments may mislead, for the report
    posterior: OutcomePosterior | None = None
    delays: tuple[DelayCurve, ...] = ()  # by offer; empty if conversion times are unknown
    changes: tuple[OfferChange, ...] = ()

    @classmethod
    def create_uniform_prior(cls, experiment: Experiment) -> Segmentation:
        """Return the model before any data: one segment, with a uniform prior per offer."""
        offer_count = len(experiment.offers)
        segment = Segment(UNSEGMENTED_RULE, 1.0, tuple(range(offer_count)))
        return cls(tree=0, segments=(segment,), arms=(Arm(),) * offer_count)


def build_segment_router(
    tree: Split | int, covariates: Sequence[Covariate]
) -> Callable[[Mapping[str, Any]], int]:
    """Return a function from a raw or parsed context to its segment index in `tree`.

    The function parses only the `covariates` that the context's path through `tree` splits on.
    """
    covariates_by_name = {covariate.name: covariate for covariate in covariates}

    # This runs per request, so a split is compiled to a tuple with a lookup table of its levels.
    def compile_node(node: Split | int) -> Any:
        if isinstance(node, int):
            return node
        covariate = covariates_by_name[node.covariate]
        yes, no = compile_node(node.yes), compile_node(node.no)
        branches = {level: yes if level in node.among else no for level in covariate.levels}

        def select_branch(raw_value: object) -> Any:
            value = covariate.parse_value(raw_value)
            if value is None:
                return yes if node.missing else no
            if isinstance(value, str):
                return branches[value]
            return yes if value < node.below else no  # type: ignore[operator]

        return node.covariate, branches, select_branch

    root = compile_node(tree)

    def route_context(context: Mapping[str, Any]) -> int:
        node = root
        while type(node) is tuple:
            name, branches, select_branch = node
            raw_value = context.get(name)
            if type(raw_value) is str and raw_value in branches:
                node = branches[raw_value]
            else:
                node = select_branch(raw_value)
        return node  # type: ignore[no-any-return]

    return route_context


def assign_segments(
    tree: Split | int, covariates: Sequence[Covariate], matrix: FloatArray
) -> IntArray:
    """Return the segment index in `tree` of each row of `matrix`, which encodes `covariates`."""
    column_indices = {covariate.name: column for column, covariate in enumerate(covariates)}
    segments = np.empty(len(matrix), np.int64)
    stack = [(tree, np.arange(len(matrix)))]
    while stack:
        node, rows = stack.pop()
        if isinstance(node, int):
            segments[rows] = node
        elif len(rows):
            column = column_indices[node.covariate]
            is_yes = _evaluate_split(node, covariates[column], matrix[:, column][rows])
            stack += [(node.yes, rows[is_yes]), (node.no, rows[~is_yes])]
    return segments


def _evaluate_split(split: Split, covariate: Covariate, values: FloatArray) -> BoolArray:
    """Return the mask of the encoded `values` that take the `yes` branch. NaN is missing."""
    if split.below is not None:
        # Every comparison with NaN is false, so the negated form includes missing values.
        return ~(values >= split.below) if split.missing else values < split.below
    level_mask = np.array([level in split.among for level in covariate.levels] + [split.missing])
    return level_mask[np.fmin(values, len(covariate.levels)).astype(np.intp)]
