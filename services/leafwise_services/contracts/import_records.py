"""Imported counts: the body that `leafwise import` sends, and the record that is logged."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from leafwise.core import limits
from leafwise.core.fields import Identifier, Label, StrictModel
from leafwise.data.counts import CLUSTER_COUNT
from leafwise.tabular.dates import DateRange

_Amount = Annotated[float, Field(ge=0, le=1e36)]

COLUMN_BY_MEASURE = {
    "units": "units",
    "unique_users": "people",
    "conversions": "conversions",
    "impressions": "impressions",
    "spend": "spend",
    "spend_squared": "spend_squared",
    "converted_spend": "converted_spend",
    "costed_impressions": "priced",
    "observed_cost": "paid",
    "value": "value",
    "value_squared": "value_squared",
}
"""The name of each additive field of `Counts` in import records and in the ledger's SQL.

The values and their order are stored formats, and must not change when a field is renamed.
"""

ADDED_MEASURES = ("valued_conversions", "repeat_conversion_pairs")
"""The additive fields that format 1 lacks. They are stored under their own names."""


class ImportedCountRow(StrictModel):
    """A row of `Counts`."""

    goal: Label
    offer: Label | None
    context: dict[str, Any]
    randomized: bool
    shown: bool
    restricted: bool
    probability: Annotated[float, Field(gt=0, le=1)] | None
    units: Annotated[int, Field(ge=0, le=10**15)]
    people: _Amount
    conversions: _Amount
    impressions: Annotated[int, Field(ge=0, le=10**15)]
    spend: _Amount
    spend_squared: _Amount
    converted_spend: _Amount
    priced: _Amount
    paid: _Amount
    value: Annotated[float, Field(ge=-1e36, le=1e36)]
    value_squared: _Amount | None
    valued_conversions: _Amount | None = None  # None: all of `conversions`, unless `value` is 0
    repeat_conversion_pairs: _Amount = 0
    is_trial: bool = True
    is_observation: bool = True
    is_repeat: bool = False
    cluster: Annotated[int, Field(ge=0, lt=CLUSTER_COUNT)] | None = None


class ImportSource(StrictModel):
    file: Identifier  # a digest of its content
    name: Identifier
    dates: DateRange | None
    round: Identifier | None  # a fingerprint of this batch's units, independent of outcomes


class ImportChunk(StrictModel):
    """Chunk `number` of a batch. The batch counts once all `parts` chunks are in the log."""

    source: ImportSource
    piece: Annotated[int, Field(ge=0, le=10**9)]  # the file's own number for the batch, or 0
    batch: Annotated[int, Field(ge=0, le=10**9)]
    number: Annotated[int, Field(ge=0, le=10**6)]
    parts: Annotated[int, Field(ge=1, le=10**6)]
    groups: Annotated[list[ImportedCountRow], Field(max_length=limits.MAX_BULK_ITEMS)]


class ImportResponse(BaseModel):
    state: Literal["added", "known"]  # "known": an earlier import holds the whole batch
