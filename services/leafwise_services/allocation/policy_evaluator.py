"""Evaluating a decision request against the active policy."""

import os
from collections.abc import Collection
from functools import cached_property
from itertools import count
from math import inf

from msgspec import Raw, Struct, json
from msgspec.structs import replace
from pydantic import JsonValue
from xxhash import xxh3_128_hexdigest

from leafwise.core.persistence import FORMAT_VERSION
from leafwise.data.contexts import find_unrecognized_values
from leafwise.planning.targets import AudienceTarget, build_target_distribution
from leafwise.policy.sampling import CategoricalDistribution, Decision
from leafwise_services.allocation.schemas import DecisionRequest
from leafwise_services.allocation.spend_tracker import SpendTracker
from leafwise_services.contracts.event_records import Assignment
from leafwise_services.contracts.policy_records import PolicyVersion

# For this long after a record's time, an allocator may still have served the previous record.
_POLICY_PROPAGATION_SECONDS = 5.0

_PROCESS_TOKEN = os.urandom(6).hex()
_IMPRESSION_COUNTER = count()
_encode_json = json.Encoder().encode


class OfferAttributes(Struct, frozen=True):
    """The properties of an offer that a decision needs."""

    payload: JsonValue
    cost: float
    is_control: bool


class PendingDecision(Struct, gc=False):
    """A sampled assignment, which is served unless the unit has a sticky assignment."""

    experiment: str
    evaluator: PolicyEvaluator
    exclude: Collection[str]
    allowed_offers: dict[str | None, OfferAttributes]  # by name; None is the no-offer arm
    unit_id: str
    impression_id: str
    defer: bool
    is_halted: bool
    sampled_assignment: Assignment
    is_sticky: bool  # whether `sampled_assignment` may become the sticky assignment
    # `StickyAssignmentResolver` sets these.
    sticky_assignment: Assignment | None = None  # an earlier one that has not expired
    is_provisional: bool = False


class PolicyEvaluator:
    """Samples assignments from one policy version."""

    def __init__(self, policy_version: PolicyVersion, spend_tracker: SpendTracker) -> None:
        self.policy_version = policy_version
        self._policy = policy_version.policy
        self._experiment = experiment = policy_version.experiment
        self.spend_tracker = spend_tracker
        self._name = experiment.name
        self._covariates = experiment.covariates
        self._parse_context = policy_version.parse_context
        self.has_budget = experiment.budget is not None
        self.batch = self._policy.batch
        self.ttl_seconds = experiment.assignment_ttl_seconds
        self._is_finished = self._policy.finished
        self._outdated_ttl_seconds = self.ttl_seconds
        if self._is_finished and self.ttl_seconds < inf:
            self._outdated_ttl_seconds = min(self.ttl_seconds, experiment.window_seconds)
        self._record = policy_version.record
        self._offer_attributes: dict[str | None, OfferAttributes] = {
            None: OfferAttributes(None, 0.0, False)
        }
        for offer, cost in zip(experiment.offers, experiment.impression_costs, strict=True):
            if offer.is_active:
                self._offer_attributes[offer.name] = OfferAttributes(
                    offer.payload, cost, offer.control
                )

    @cached_property
    def target_distribution(self) -> CategoricalDistribution[AudienceTarget]:
        return build_target_distribution(self._policy)

    def is_halted(self, now: float) -> bool:
        return self._record.paused or self.is_budget_exhausted(now)

    def is_budget_exhausted(self, now: float) -> bool:
        budget = self._experiment.budget
        return budget is not None and (
            now < self._record.budget_exhausted_until
            or self.spend_tracker.is_budget_exhausted(budget, now)
        )

    def is_expired(self, assignment: Assignment, now: float) -> bool:
        """Return whether a unit with `assignment` is resampled at the Unix time `now`.

        A finished experiment has no next batch. There, an assignment that precedes the current
        record, or that `exclude` restricted, expires as one from an earlier batch does.
        """
        age_seconds = now - assignment.time
        if assignment.batch < self.batch:
            return assignment.is_batch_scoped or age_seconds >= self._outdated_ttl_seconds
        if self._is_finished:
            seconds_after_record = assignment.time - self._record.time
            if assignment.is_batch_scoped and seconds_after_record < 0:
                return True
            if assignment.restricted or seconds_after_record < _POLICY_PROPAGATION_SECONDS:
                return age_seconds >= self._outdated_ttl_seconds
        return age_seconds >= self.ttl_seconds

    def evaluate_request(self, request: DecisionRequest, now: float) -> PendingDecision:
        """Sample an assignment for `request` at the Unix time `now`, without any I/O."""
        policy = self._policy
        covariates = self._covariates
        raw_context = request.context or {}
        context = self._parse_context(raw_context)
        request_id = request.request_id
        unit_id = request.unit_id or _generate_unit_id(request_id)
        impression_id = request_id or f"{_PROCESS_TOKEN}{next(_IMPRESSION_COUNTER):x}"
        allowed_offers = self._offer_attributes
        excluded_indices = None
        if exclude := request.exclude or ():
            excluded_indices = policy.get_offer_indices(set(exclude))
            excluded_names = {self._experiment.offers[offer].name for offer in excluded_indices}
            allowed_offers = {
                name: attributes
                for name, attributes in allowed_offers.items()
                if name not in excluded_names
            }
        # No id contains a tab, so this draw is independent of every unit's own.
        draw_id = unit_id if self.ttl_seconds else f"{unit_id}\t{impression_id}"
        decision = policy.decide(context, draw_id, exclude)
        unrecognized_values = None
        if len(context) < len(covariates):
            unrecognized_values = find_unrecognized_values(covariates, raw_context, context)
        # Positional, because keyword arguments add about 1% to the cost of a bulk decision.
        assignment = Assignment(
            FORMAT_VERSION,
            decision.offer,
            decision.probability,
            decision.randomized,
            decision.batch,
            now,
            Raw(_encode_json(context)),
            unrecognized_values,
            decision.segment,
            decision.expected_rate,
            decision.expected_value,
            bool(excluded_indices),
        )
        pending = PendingDecision(
            self._name,
            self,
            exclude,
            allowed_offers,
            unit_id,
            impression_id,
            request.defer or False,
            False,  # is_halted
            assignment,
            # is_sticky: a no-offer result under `exclude` must not apply to later requests.
            not (excluded_indices and decision.offer is None),
        )
        if self._record.paused:
            self.apply_fallback(pending, is_budget_exhausted=False)
        return pending

    def redraw_assignment(
        self, pending: PendingDecision, unit_id: str, expired: Assignment | None = None
    ) -> None:
        """Replace the sampled offer of `pending` with a draw on `unit_id`.

        The draw that renews `expired` is independent of the unit's other draws, also in one batch.
        """
        draw_id = unit_id if expired is None else f"{unit_id}\t{expired.time!r}"
        context = json.decode(pending.sampled_assignment.context)
        decision = self._policy.decide(context, draw_id, pending.exclude)
        _replace_sampled_offer(pending, decision, is_renewal=expired is not None)
        pending.is_sticky = not (pending.exclude and decision.offer is None)

    def apply_fallback(self, pending: PendingDecision, *, is_budget_exhausted: bool) -> None:
        """Replace the sampled offer of `pending` with the control offer, or with no offer.

        The control offer is skipped if it is excluded, or if it has a cost and
        `is_budget_exhausted` is True.
        """
        control = next(
            (offer for offer in pending.allowed_offers.values() if offer.is_control), None
        )
        allow_control = control is not None and not (is_budget_exhausted and control.cost)
        decision = self._policy.get_fallback_decision(
            pending.sampled_assignment.segment or 0, allow_control=allow_control
        )
        _replace_sampled_offer(pending, decision, is_renewal=False)
        pending.is_halted = True
        pending.is_sticky = False


def _replace_sampled_offer(
    pending: PendingDecision, decision: Decision, *, is_renewal: bool
) -> None:
    pending.sampled_assignment = replace(
        pending.sampled_assignment,
        offer=decision.offer,
        probability=decision.probability,
        randomized=decision.randomized and not is_renewal,
        expected_rate=decision.expected_rate,
        expected_value=decision.expected_value,
        is_renewal=is_renewal,
    )


def _generate_unit_id(request_id: str | None) -> str:
    """Derive the id from `request_id` if there is one, so that a retry gets the same unit."""
    return xxh3_128_hexdigest(request_id.encode()) if request_id else os.urandom(16).hex()
