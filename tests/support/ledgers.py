"""A ledger of one experiment `x`, built from records with given times."""

from contextlib import closing, contextmanager

from msgspec import Raw

from leafwise.core.persistence import FORMAT_VERSION
from leafwise_services.backends.sqlite import SqliteLog
from leafwise_services.contracts.event_records import (
    CONVERSIONS_TOPIC,
    IMPRESSIONS_TOPIC,
    Assignment,
    DecisionRecord,
    pack_events,
)
from leafwise_services.ledger import Ledger


def make_decision(unit_id, offer, time, *, batch=0, randomized=True):
    assignment = Assignment(FORMAT_VERSION, offer, 0.5, randomized, batch, time, Raw(b"{}"))
    is_exposed = offer is not None
    return DecisionRecord(FORMAT_VERSION, "x", unit_id, str(time), time, is_exposed, 0, assignment)


@contextmanager
def open_snapshot(directory, decisions, conversions):
    with (
        closing(SqliteLog(directory / "log")) as log,
        closing(Ledger(directory / "db", log)) as ledger,
    ):
        log.append(
            pack_events(IMPRESSIONS_TOPIC, decisions) + pack_events(CONVERSIONS_TOPIC, conversions)
        )
        ledger.consume_log()
        with ledger.open_snapshot() as snapshot:
            yield snapshot
