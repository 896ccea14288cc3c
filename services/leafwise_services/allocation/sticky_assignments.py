"""Reading, claiming and renewing sticky assignments in the policy store.

One claim resolves a unit that is new or has a valid assignment. For a linked id or an expired
assignment, the resolver reads the assignments of the whole alias set, and writes by
compare-and-swap on all of them. If another request wins that race, it starts again.
"""

from collections.abc import Callable
from typing import NamedTuple

from leafwise.core.errors import UnavailableError
from leafwise_services.allocation.linked_units import list_assigned_ids, select_current_assignment
from leafwise_services.allocation.policy_evaluator import PendingDecision
from leafwise_services.contracts.alias_sets import (
    AliasGroup,
    AliasSet,
    decode_alias_set,
    list_unit_ids,
)
from leafwise_services.contracts.assignment_claims import build_claim, expires_after_batch
from leafwise_services.contracts.event_records import Assignment
from leafwise_services.contracts.ports import (
    AssignmentClaim,
    AssignmentSwap,
    PolicyStore,
    WriteRejectedError,
)


class _UnresolvedClaim(NamedTuple):
    decision: PendingDecision
    alias_set: AliasSet


class StickyAssignmentResolver:
    """Thread-safe. Each call blocks on the store.

    Args:
        store: Holds the sticky assignments and the alias sets.
        is_store_reachable: While this returns False, decisions skip `store`.
    """

    def __init__(self, store: PolicyStore, is_store_reachable: Callable[[], bool]) -> None:
        self._store = store
        self._is_store_reachable = is_store_reachable

    def resolve_decisions(self, decisions: list[PendingDecision], *, persist: bool) -> None:
        """Set each decision's `sticky_assignment`, or else store its sampled one if `persist`.

        A renewal or a linked id is sampled again first. A decision that needs the store is
        provisional if the store fails; modeling backfills it once the store accepts writes.
        """
        pending = [decision for decision in decisions if decision.evaluator.ttl_seconds]
        try:
            while pending:
                unresolved = self._claim_assignments(pending, persist=persist)
                pending = [claim.decision for claim in unresolved]
                if unresolved:
                    pending = self._resolve_claims(unresolved, persist=persist)
        except UnavailableError as error:
            if persist and isinstance(error, WriteRejectedError):
                self.resolve_decisions(pending, persist=False)
            for decision in pending:
                decision.is_provisional = decision.sticky_assignment is None

    def _claim_assignments(
        self, decisions: list[PendingDecision], *, persist: bool
    ) -> list[_UnresolvedClaim]:
        if not self._is_store_reachable():
            raise UnavailableError("the policy store is unreachable")
        claims = [
            build_claim(decision.experiment, decision.unit_id, decision.sampled_assignment)
            if persist and decision.is_sticky
            else _build_lookup(decision, decision.unit_id)
            for decision in decisions
        ]
        unresolved = []
        for decision, result in zip(decisions, self._store.claim_assignments(claims), strict=True):
            if result is None:
                continue
            if isinstance(result, bytes):
                assignment = Assignment.from_bytes(result)
                if not decision.evaluator.is_expired(assignment, decision.sampled_assignment.time):
                    decision.sticky_assignment = assignment
                    continue
                alias_set: AliasSet = (AliasGroup((decision.unit_id,)),)
            else:
                alias_set = decode_alias_set(result.encoded_set)
            if not decision.is_halted:  # a fallback is the same whatever the store holds
                unresolved.append(_UnresolvedClaim(decision, alias_set))
        return unresolved

    def _resolve_claims(
        self, claims: list[_UnresolvedClaim], *, persist: bool
    ) -> list[PendingDecision]:
        """Return the decisions whose write lost a race."""
        keys = {
            (decision.experiment, unit_id): None
            for decision, alias_set in claims
            for unit_id in list_unit_ids(alias_set)
        }
        stored_by_key = dict(zip(keys, self._store.get_assignments(list(keys)), strict=True))
        writers, transactions = [], []
        for decision, alias_set in claims:
            stored_by_id = {
                unit_id: stored_by_key[decision.experiment, unit_id]
                for unit_id in list_unit_ids(alias_set)
            }
            target_ids = _reconcile_decision(decision, alias_set, stored_by_id)
            if persist and target_ids:
                writers.append(decision)
                transactions.append(_build_swaps(decision, stored_by_id, target_ids))
        results = self._store.swap_assignments(transactions) if transactions else []
        return [
            writer for writer, is_applied in zip(writers, results, strict=True) if not is_applied
        ]


def _reconcile_decision(
    decision: PendingDecision, alias_set: AliasSet, stored_by_id: dict[str, bytes | None]
) -> list[str]:
    """Update `decision`, and return the ids under which to store its sampled assignment, if any.

    Every draw is on an id that does not depend on the requested one, so that linked ids agree.
    """
    evaluator = decision.evaluator
    assignments = _decode_assignments(stored_by_id, evaluator.batch)
    assigned_ids = list_assigned_ids(alias_set, decision.unit_id, assignments)
    current = select_current_assignment(
        [assignments[unit_id] for unit_id in assigned_ids], evaluator.ttl_seconds
    )
    if current is None:
        # A write under every id conflicts with that of a request that has seen a larger set.
        target_ids = list(stored_by_id)
        evaluator.redraw_assignment(decision, min(target_ids))
        return target_ids if decision.is_sticky else []
    holder_ids = [unit_id for unit_id, other in assignments.items() if other.is_copy_of(current)]
    if evaluator.is_expired(current, decision.sampled_assignment.time):
        evaluator.redraw_assignment(decision, min(holder_ids), expired=current)
        return [*assigned_ids, *holder_ids] if decision.is_sticky else []
    decision.sticky_assignment = current
    if current.offer not in decision.allowed_offers:
        evaluator.redraw_assignment(decision, min(set(holder_ids).intersection(assigned_ids)))
    return []


def _decode_assignments(stored_by_id: dict[str, bytes | None], batch: int) -> dict[str, Assignment]:
    """Decode the stored assignments, without those that the store treats as absent in `batch`."""
    assignments = {
        unit_id: Assignment.from_bytes(stored) for unit_id, stored in stored_by_id.items() if stored
    }
    return {
        unit_id: assignment
        for unit_id, assignment in assignments.items()
        if not expires_after_batch(assignment) or assignment.batch >= batch
    }


def _build_swaps(
    decision: PendingDecision, stored_by_id: dict[str, bytes | None], target_ids: list[str]
) -> list[AssignmentSwap]:
    return [
        AssignmentSwap(
            build_claim(decision.experiment, unit_id, decision.sampled_assignment)
            if unit_id in target_ids
            else _build_lookup(decision, unit_id),
            stored,
        )
        for unit_id, stored in stored_by_id.items()
    ]


def _build_lookup(decision: PendingDecision, unit_id: str) -> AssignmentClaim:
    return AssignmentClaim(decision.experiment, unit_id, decision.evaluator.batch, None)
