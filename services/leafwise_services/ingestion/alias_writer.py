"""Applying new links to the policy store, so that a decision right after a login sees them."""

from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter

from leafwise.core.errors import UnavailableError
from leafwise_services.contracts.alias_sets import apply_link, decode_alias_set, encode_alias_set
from leafwise_services.contracts.event_records import AliasRecord
from leafwise_services.contracts.ports import PolicyStore


def apply_links_to_store(store: PolicyStore, links: Sequence[AliasRecord]) -> None:
    """Update the alias sets in `store` with `links`, unless `store` is unavailable.

    The update is not atomic. Modeling rewrites the sets from the event log, which repairs both a
    failed write and a race between replicas.
    """
    unit_ids = list({unit_id for link in links for unit_id in (link.unit_id, link.previous_id)})
    with suppress(UnavailableError):
        sets_by_id = {
            unit_id: decode_alias_set(encoded_set)
            for unit_id, encoded_set in zip(unit_ids, store.get_alias_sets(unit_ids), strict=True)
            if encoded_set
        }
        changed_ids: set[str] = set()
        for link in sorted(links, key=attrgetter("time", "unit_id", "previous_id")):
            changed_ids.update(apply_link(sets_by_id, link))
        if changed_ids:
            store.put_alias_sets(
                {unit_id: encode_alias_set(sets_by_id[unit_id]) for unit_id in changed_ids}
            )
