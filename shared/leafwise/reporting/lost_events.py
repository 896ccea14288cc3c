"""The check `lost_events`: whether trackers' events are rejected, unmatched or late."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import get_args

import numpy as np
from scipy.special import bdtrc

from leafwise.reporting.checks import CHECK_ALPHA, CheckResult
from leafwise.reporting.totals import EventCounts, EventGroup, EventType
from leafwise.statistics.hypothesis_tests import compute_fisher_p_value

_MAX_REJECTED_SHARE = 0.01
_MAX_UNMATCHED_SHARE = 0.2
_MAX_LATE_SHARE = 0.2
# Correct tracking also yields some late events and unmatched refunds, so fewer than this pass.
_MIN_LOST_COUNT = 5
_MAX_NAMED_OFFER_COUNT = 3

_PLURAL_BY_TYPE = {
    "conversion": "conversions",
    "impression": "impression events",
    "refund": "refunds",
}
_UNMATCHED_REMEDY_BY_TYPE = {
    "conversion": "the `unit_id` that was decided, and the `goal`",
    "impression": "the `unit_id` that was decided",
    "refund": "the `unit_id` of the order, and its `id` as `conversion_id`",
}
_LATE_REMEDY = (
    "Lengthen `window` and apply the spec: the report is then recomputed, and is not final."
)


def check_lost_events(groups: Sequence[EventGroup]) -> CheckResult:
    """Check that few events of each type in `groups` are rejected, unmatched or late."""
    failures = [
        failure
        for event_type in get_args(EventType)
        for failure in _describe_unattributed_events(groups, event_type)
    ]
    if late_failures := list(_describe_late_events(groups)):
        failures += [*late_failures, _LATE_REMEDY]
    message = " ".join(failures) or "Few events are late, unmatched or rejected."
    return CheckResult(name="lost_events", ok=not failures, message=message)


def find_late_offers(groups: Sequence[EventGroup]) -> dict[str, float]:
    """Return the late share of each offer that fails the check, highest first.

    `groups` must have one type and goal. An offer fails if its share exceeds the limit, and either
    the excess is significant or the share over all offers also exceeds the limit. It also fails if
    it overtakes the leading offer after the window.
    """
    has_high_overall_share = _has_high_late_share(groups)
    shares = _find_overtaking_offers(groups)
    for offer, offer_groups in _group_by_key(groups, lambda group: group.offer).items():
        late_count, total = _count_late_events(offer_groups)
        if offer is None or late_count <= _MAX_LATE_SHARE * total:
            continue
        if has_high_overall_share or bdtrc(late_count - 1, total, _MAX_LATE_SHARE) < CHECK_ALPHA:
            shares[offer] = late_count / total
    return dict(sorted(shares.items(), key=lambda item: (-item[1], item[0])))


def _find_overtaking_offers(groups: Sequence[EventGroup]) -> dict[str, float]:
    """Return the offers with significantly more converted units than the leader within the window.

    Their conversions need not be `late`: a decision just before a purchase starts a new window.
    """
    coverages = {group.offer: group.coverage for group in groups if group.offer and group.coverage}
    if not coverages:
        return {}
    leader = max(coverages.values(), key=lambda coverage: coverage.converted / coverage.units)
    shares = {}
    for offer, coverage in coverages.items():
        units = np.array([leader.units, coverage.units], float)
        totals = np.array([c.converted + c.converted_later for c in (leader, coverage)], float)
        leader_rate, rate = totals / units
        if rate > leader_rate and compute_fisher_p_value(totals, units) < CHECK_ALPHA:
            shares[offer] = coverage.converted_later / float(totals[1])
    return shares


def format_late_offers(shares: dict[str, float]) -> str:
    """Format the result of `find_late_offers`.

    >>> format_late_offers({"b": 0.8, "a": 0.25})
    "80% for 'b', 25% for 'a'"
    """
    parts = [f"{share:.0%} for {offer!r}" for offer, share in shares.items()]
    if len(parts) > _MAX_NAMED_OFFER_COUNT:
        omitted_count = len(parts) - _MAX_NAMED_OFFER_COUNT
        parts[_MAX_NAMED_OFFER_COUNT:] = [
            f"and over {_MAX_LATE_SHARE:.0%} for {omitted_count} more"
        ]
    return ", ".join(parts)


def _describe_unattributed_events(
    groups: Sequence[EventGroup], event_type: EventType
) -> Iterator[str]:
    groups = [group for group in groups if group.type == event_type]
    counts = EventCounts.from_groups(groups)
    distinct_count = max(counts.received - counts.duplicate, 1)
    # An event that matches no unit could be any experiment's, so it is a share of all their events.
    rejected_share = unmatched_share = 0.0
    for goal, goal_groups in _group_by_key(groups, lambda group: group.goal).items():
        total = distinct_count + sum(g.elsewhere for g in groups if goal in (None, g.goal))
        rejected_share += sum(group.rejected for group in goal_groups) / total
        unmatched_share += sum(group.unmatched for group in goal_groups) / total
    plural = _PLURAL_BY_TYPE[event_type]
    if rejected_share > _MAX_REJECTED_SHARE:
        yield (
            f"{rejected_share:.0%} of {plural} are rejected: the topic of rejected events gives "
            "each one's reason."
        )
    if event_type == "refund" and counts.unmatched < _MIN_LOST_COUNT:
        return
    if unmatched_share > _MAX_UNMATCHED_SHARE:
        yield (
            f"{unmatched_share:.0%} of {plural} are unmatched: check that trackers send "
            f"{_UNMATCHED_REMEDY_BY_TYPE[event_type]}."
        )


def _describe_late_events(groups: Sequence[EventGroup]) -> Iterator[str]:
    groups_by_goal = _group_by_key(groups, lambda group: (group.type, group.goal))
    for (event_type, goal), goal_groups in groups_by_goal.items():
        late_offers = find_late_offers(goal_groups)
        late_count, total = _count_late_events(goal_groups)
        events = _PLURAL_BY_TYPE[event_type] + (f" on the goal {goal!r}" if goal else "")
        offer_clause = f": {format_late_offers(late_offers)}" if late_offers else ""
        if _has_high_late_share(goal_groups) or (late_offers and late_count >= _MIN_LOST_COUNT):
            yield f"{late_count / total:.0%} of {events} are late{offer_clause}."
        elif late_offers:
            yield f"Many {events} are late{offer_clause}."


def _count_late_events(groups: Sequence[EventGroup]) -> tuple[int, int]:
    """Return the late events, and those plus the accepted ones.

    A further purchase of a unit that has converted is expected after any window, and is omitted.
    """
    late_count = sum(group.late - group.late_repeats for group in groups)
    return late_count, late_count + sum(group.accepted for group in groups)


def _has_high_late_share(groups: Sequence[EventGroup]) -> bool:
    late_count, total = _count_late_events(groups)
    return late_count >= _MIN_LOST_COUNT and late_count > _MAX_LATE_SHARE * total


def _group_by_key[Key](
    groups: Iterable[EventGroup], get_key: Callable[[EventGroup], Key]
) -> dict[Key, list[EventGroup]]:
    groups_by_key = defaultdict(list)
    for group in groups:
        groups_by_key[get_key(group)].append(group)
    return groups_by_key
