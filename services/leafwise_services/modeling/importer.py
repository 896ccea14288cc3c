"""Validation and logging of the counts that `leafwise import` uploads."""

from threading import Lock

from pydantic_core import to_json

from leafwise.core.errors import BadInput, ConflictError
from leafwise.core.fields import normalize_name
from leafwise.core.persistence import FORMAT_VERSION
from leafwise.tabular.dates import order_by_dates
from leafwise_services.contracts.event_records import IMPORTS_TOPIC, POLICIES_TOPIC
from leafwise_services.contracts.import_records import (
    ImportChunk,
    ImportedCountRow,
    ImportResponse,
    ImportSource,
)
from leafwise_services.contracts.policy_records import PolicyVersion, get_policy_version
from leafwise_services.contracts.ports import EventLog, TopicRecord
from leafwise_services.ledger import Ledger
from leafwise_services.runtime.clock import Clock


class CountImporter:
    def __init__(self, log: EventLog, ledger: Ledger, clock: Clock) -> None:
        self._log = log
        self._ledger = ledger
        self._clock = clock
        self._lock = Lock()

    def import_chunk(self, name: str, chunk: ImportChunk) -> ImportResponse:
        """Append `chunk` to the experiment `name`, unless its batch has been imported already.

        Raises:
            ConflictError: Another imported file holds the same batch, or overlapping dates.
        """
        if chunk.number >= chunk.parts:
            raise BadInput(f"number={chunk.number} must be less than parts={chunk.parts}")
        with self._lock:
            self._ledger.consume_log([POLICIES_TOPIC, IMPORTS_TOPIC])
            current = get_policy_version(self._ledger.policy_versions, name)
            with self._ledger.open_snapshot() as snapshot:
                imported = snapshot.list_imported_sources(name)
            imported_batches = {(source.file, piece) for source, piece in imported}
            if (chunk.source.file, chunk.piece) in imported_batches:
                return ImportResponse(state="known")
            other_sources = [source for source, _ in imported if source.file != chunk.source.file]
            for source in other_sources:
                if source.round is not None and source.round == chunk.source.round:
                    raise ConflictError(
                        f"{chunk.source.name} holds batch {chunk.piece}, which was imported from "
                        f"{source.name} and would count twice; import a batch once, when complete"
                    )
            for source in {source.file: source for source in other_sources}.values():
                _check_no_date_overlap(source, chunk.source)
            line = chunk.model_dump(exclude={"groups"}) | {
                "v": FORMAT_VERSION,
                "type": "import",
                "experiment": name,
                "time": self._clock(),
                "groups": [_normalize_row(current, row) for row in chunk.groups],
            }
            self._log.append([TopicRecord(IMPORTS_TOPIC, to_json(line) + b"\n")])
        return ImportResponse(state="added")


def _check_no_date_overlap(old: ImportSource, new: ImportSource) -> None:
    if old.dates and new.dates:
        try:
            order_by_dates([f"the imported {old.name}", new.name], [old.dates, new.dates])
        except BadInput as error:
            raise ConflictError(str(error)) from None


def _normalize_row(current: PolicyVersion, row: ImportedCountRow) -> dict[str, object]:
    experiment = current.experiment
    if not max(row.conversions, row.people) <= row.units * (1 + 1e-9):
        raise BadInput(
            f"groups: conversions={row.conversions:g} and people={row.people:g} "
            f"must be at most units={row.units}"
        )
    if (row.valued_conversions or 0) > row.conversions * (1 + 1e-9):
        raise BadInput(
            f"groups: valued_conversions={row.valued_conversions:g} must be at most "
            f"conversions={row.conversions:g}"
        )
    if not row.priced <= max(row.units, row.impressions) * (1 + 1e-9):
        raise BadInput(
            f"groups: priced={row.priced:g} must be at most units={row.units} or "
            f"impressions={row.impressions}"
        )
    if not (row.is_trial or row.is_observation):
        raise BadInput("groups: is_trial=false and is_observation=false; one must be true")
    offer = None
    if row.offer is not None:
        offer = experiment.offers[experiment.get_offer_index(row.offer)].name
    context = current.parse_context(row.context)
    return vars(row) | {"goal": normalize_name(row.goal), "offer": offer, "context": context}
