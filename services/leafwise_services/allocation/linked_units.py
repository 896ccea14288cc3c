"""The one assignment that linked ids share, given what the store holds under each id."""

from collections.abc import Collection, Iterable, Mapping
from math import inf
from operator import attrgetter

from leafwise_services.contracts.alias_sets import AliasGroup, AliasSet
from leafwise_services.contracts.event_records import Assignment


def list_assigned_ids(
    alias_set: AliasSet, unit_id: str, assignments: Mapping[str, Assignment]
) -> list[str]:
    """Return the ids in `assignments` that are one unit with `unit_id`.

    A group that a public link attached is a unit of its own, if at that time both it and an earlier
    group had an assignment. A forged link therefore changes the offer of no id, not even of one
    that is served another id's assignment. The ledger divides a set by the same rule.
    """
    joined_ids: list[str] = []
    for group in sorted(alias_set, key=_get_attachment_time):
        group_ids = [member_id for member_id in group.unit_ids if member_id in assignments]
        is_separate = all(
            _was_assigned_before(group, [assignments[member_id] for member_id in member_ids])
            for member_ids in (group_ids, joined_ids)
        )
        if not is_separate:
            joined_ids += group_ids
        elif unit_id in group.unit_ids:
            return group_ids
    return joined_ids


def select_current_assignment(
    assignments: Collection[Assignment], ttl_seconds: float
) -> Assignment | None:
    """Return the assignment that counts among those of one unit. It may have expired.

    That is the earliest, unless a later one is a renewal or was made after `ttl_seconds`. An
    assignment that `is_batch_scoped` loses to any other.
    """
    sticky = [assignment for assignment in assignments if not assignment.is_batch_scoped]
    current = None
    for assignment in sorted(sticky or assignments, key=attrgetter("time", "batch")):
        if (
            current is None
            or assignment.is_renewal
            or assignment.time - current.time >= ttl_seconds
        ):
            current = assignment
    return current


def _get_attachment_time(group: AliasGroup) -> float:
    return -inf if group.attached_at is None else group.attached_at


def _was_assigned_before(group: AliasGroup, assignments: Iterable[Assignment]) -> bool:
    """Return whether any of `assignments` existed when a public link attached `group`."""
    # A renewal has overwritten the first assignment, which may have been of any age.
    return group.attached_at is not None and any(
        assignment.is_renewal or assignment.time <= group.attached_at for assignment in assignments
    )
