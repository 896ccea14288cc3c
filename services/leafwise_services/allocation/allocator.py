"""Deciding which offer is served, within the budget, and logging the decisions."""

from collections.abc import Callable
from copy import copy
from threading import Lock

from msgspec.structs import replace

from leafwise.core.persistence import FORMAT_VERSION
from leafwise_services.allocation.policy_evaluator import PendingDecision
from leafwise_services.allocation.schemas import DecisionResponse
from leafwise_services.allocation.sticky_assignments import StickyAssignmentResolver
from leafwise_services.contracts.event_records import (
    IMPRESSIONS_TOPIC,
    DecisionRecord,
    OverrideRecord,
    pack_events,
)
from leafwise_services.contracts.ports import PolicyStore, TopicRecord


class Allocator:
    """Thread-safe. Each call blocks on the store and the log, so callers should batch decisions.

    Args:
        append_records: Writes records durably, to the event log or the spool.
        store: Holds the sticky assignments.
        is_store_reachable: While this returns False, decisions skip `store`.
    """

    def __init__(
        self,
        append_records: Callable[[list[TopicRecord]], None],
        store: PolicyStore,
        is_store_reachable: Callable[[], bool],
    ) -> None:
        self.decision_count = self.provisional_decision_count = 0
        self._append_records = append_records
        self._resolver = StickyAssignmentResolver(store, is_store_reachable)
        self._lock = Lock()

    def assign_offers(self, decisions: list[PendingDecision]) -> list[DecisionResponse]:
        """Resolve `decisions` against the sticky assignments, and return once all are logged.

        The store is written first. A crash before the log is written leaves an assignment that no
        client has received, and the unit's next request logs it in full.
        """
        records = self._resolve_assignments(decisions, persist=True)
        self._append_records(pack_events(IMPRESSIONS_TOPIC, records))
        provisional_count = len([record for record in records if record.provisional])
        with self._lock:
            self.decision_count += len(records)
            self.provisional_decision_count += provisional_count
        return list(map(_build_response, decisions, records, strict=True))

    def preview_offers(self, decisions: list[PendingDecision]) -> list[DecisionResponse]:
        """Return what `assign_offers` would return, without storing or logging anything."""
        records = self._resolve_assignments(decisions, persist=False)
        return list(map(_build_response, decisions, records, strict=True))

    def _resolve_assignments(
        self, decisions: list[PendingDecision], *, persist: bool
    ) -> list[DecisionRecord]:
        budgeted = [decision for decision in decisions if decision.evaluator.has_budget]
        charges = self._enforce_budgets(budgeted, persist=persist) if budgeted else []
        self._resolver.resolve_decisions(decisions, persist=persist)
        if persist:
            for decision, charge in zip(budgeted, charges, strict=True):
                # A concurrent request for the unit may have stored another offer since the preview.
                if correction := _get_charge(_build_record(decision)) - charge:
                    decision.evaluator.spend_tracker.add_cost(correction)
        return list(map(_build_record, decisions))

    def _enforce_budgets(self, decisions: list[PendingDecision], *, persist: bool) -> list[float]:
        """Apply the fallback once a budget is exhausted, and return each decision's charge."""
        # The cost depends on the unit's sticky assignment or its renewal, so preview that first.
        previews = list(map(copy, decisions))
        self._resolver.resolve_decisions(previews, persist=False)
        charges = []
        with self._lock:
            for decision, preview in zip(decisions, previews, strict=True):
                evaluator = decision.evaluator
                charge = 0.0
                if evaluator.is_budget_exhausted(decision.sampled_assignment.time):
                    evaluator.apply_fallback(decision, is_budget_exhausted=True)
                elif persist:
                    charge = _get_charge(_build_record(preview))
                    evaluator.spend_tracker.add_cost(charge)
                charges.append(charge)
        return charges


def _get_charge(record: DecisionRecord) -> float:
    return record.cost if record.is_exposed else 0.0


def _build_record(decision: PendingDecision) -> DecisionRecord:
    assignment = sampled = decision.sampled_assignment
    is_sticky = decision.is_sticky
    open_batch = None
    if (sticky := decision.sticky_assignment) is not None:
        is_sticky = sticky.offer in decision.allowed_offers and not decision.is_halted
        if is_sticky:
            assignment = sticky
            open_batch = None if sampled.batch == sticky.batch else sampled.batch
    if not is_sticky:
        assignment = replace(sampled, randomized=False, is_renewal=False)
    attributes = decision.allowed_offers[assignment.offer]
    is_exposed = assignment.offer is not None and (attributes.is_control or not decision.defer)
    record_class = DecisionRecord if is_sticky else OverrideRecord
    # Positional here and in `_build_response`, because keyword arguments slow every decision.
    return record_class(
        FORMAT_VERSION,
        decision.experiment,
        decision.unit_id,
        decision.impression_id,
        sampled.time,
        is_exposed,
        attributes.cost,
        assignment,
        decision.is_provisional,
        open_batch,
    )


def _build_response(decision: PendingDecision, record: DecisionRecord) -> DecisionResponse:
    assignment = record.assignment
    return DecisionResponse(
        decision.unit_id,
        assignment.offer,
        decision.allowed_offers[assignment.offer].payload,
        assignment.probability,
        assignment.randomized,
        assignment.batch,
        assignment.segment,
        assignment.expected_rate,
        assignment.expected_value,
    )
