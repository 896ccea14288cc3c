"""The request and response bodies of the modeling service."""

from typing import Annotated

from pydantic import BaseModel, Field

from leafwise.core.fields import StrictModel
from leafwise.experiment import Experiment
from leafwise_services.contracts.policy_records import ExperimentState


class BatchStatus(BaseModel):
    units: int
    mature: int
    size: int | None
    projected_size: int | None  # traffic continues while windows close, so `size` is a minimum


class SpendTotals(BaseModel):
    total: float
    today: float


class Suspension(BaseModel):
    offer: str
    reason: str


class ExperimentStatus(BaseModel):
    name: str
    spec: Experiment
    state: ExperimentState
    batch: int
    revision: int
    progress: BatchStatus
    waiting: list[str]  # changes to the offers that take effect when the batch closes
    suspended: list[Suspension]
    spend: SpendTotals | None  # None without a budget
    failure: str | None  # of the latest fit


class RollbackRequest(StrictModel):
    batch: Annotated[int, Field(ge=0, le=10**9)] | None = None  # None: the previous policy
