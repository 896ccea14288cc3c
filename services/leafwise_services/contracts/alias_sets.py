"""Alias sets, and the rule by which a link joins two of them.

A set is a list of groups. Trusted links hold a group together, and links from a public `track` key
attach groups to the set. A forged link must change no existing assignment, so a group that had its
own assignment when it was attached keeps it.
"""

from collections.abc import MutableMapping

from msgspec import Struct, msgpack

from leafwise.core import limits
from leafwise_services.contracts.event_records import AliasRecord


class AliasGroup(Struct, frozen=True, array_like=True, gc=False):
    unit_ids: tuple[str, ...]
    attached_at: float | None = None  # the time of the public link that attached it, if any


AliasSet = tuple[AliasGroup, ...]

_encode_set = msgpack.Encoder().encode
decode_alias_set = msgpack.Decoder(AliasSet).decode


def encode_alias_set(alias_set: AliasSet) -> bytes | None:
    """Encode `alias_set` for the policy store. An id that has no link is not stored."""
    return _encode_set(alias_set) if len(list_unit_ids(alias_set)) > 1 else None


def list_unit_ids(alias_set: AliasSet) -> list[str]:
    return [unit_id for group in alias_set for unit_id in group.unit_ids]


def get_alias_set(sets_by_id: MutableMapping[str, AliasSet], unit_id: str) -> AliasSet:
    """Return the set of `unit_id`. An id that `sets_by_id` lacks is alone in its set."""
    return sets_by_id.get(unit_id) or (AliasGroup((unit_id,)),)


def get_alias_group(alias_set: AliasSet, unit_id: str) -> AliasGroup:
    return next(group for group in alias_set if unit_id in group.unit_ids)


def apply_link(sets_by_id: MutableMapping[str, AliasSet], link: AliasRecord) -> list[str]:
    """Update `sets_by_id` with `link`, and return the ids whose set changed.

    `sets_by_id` must hold the sets of both ids, where they have one. A link is ignored if the set
    would exceed `limits.MAX_LINKED_IDS`, or if it is public and both ids already have a link.
    """
    first = get_alias_set(sets_by_id, link.unit_id)
    second = get_alias_set(sets_by_id, link.previous_id)
    first_ids, second_ids = list_unit_ids(first), list_unit_ids(second)
    is_same_set = link.previous_id in first_ids
    if not is_same_set and len(first_ids) + len(second_ids) > limits.MAX_LINKED_IDS:
        return []
    if link.is_trusted:
        groups = first if is_same_set else _concatenate_sets(first, second, link)
        joined = _merge_groups(groups, link, is_same_set=is_same_set)
    elif is_same_set:
        return []
    elif len(second_ids) == 1:
        joined = (*first, AliasGroup((link.previous_id,), link.time))
    elif len(first_ids) == 1:
        joined = (*second, AliasGroup((link.unit_id,), link.time))
    else:
        return []
    changed_ids = [] if joined == first else list_unit_ids(joined)
    sets_by_id.update(dict.fromkeys(changed_ids, joined))
    return changed_ids


def _concatenate_sets(first: AliasSet, second: AliasSet, link: AliasRecord) -> AliasSet:
    """Return the groups of both sets, which hold `link.unit_id` and `link.previous_id`.

    If public links attached both ids, nothing trusted joins the rest of the two sets. The
    unattached groups of `second` then count as attached by `link`.
    """
    linked_groups = get_alias_group(first, link.unit_id), get_alias_group(second, link.previous_id)
    if any(group.attached_at is None for group in linked_groups):
        return first + second
    return first + tuple(
        AliasGroup(group.unit_ids, link.time) if group.attached_at is None else group
        for group in second
    )


def _merge_groups(groups: AliasSet, link: AliasRecord, *, is_same_set: bool) -> AliasSet:
    """Return `groups`, with the groups of the two ids of `link` merged into one."""
    first = get_alias_group(groups, link.unit_id)
    second = get_alias_group(groups, link.previous_id)
    if first is second:
        return groups
    times = [group.attached_at for group in (first, second) if group.attached_at is not None]
    # Within one set, a trusted link to a group that was never attached confirms the public link.
    is_confirmed = is_same_set and len(times) < 2
    attached_at = None if is_confirmed else max(times, default=None)
    merged = AliasGroup(first.unit_ids + second.unit_ids, attached_at)
    return tuple(merged if group is first else group for group in groups if group is not second)
