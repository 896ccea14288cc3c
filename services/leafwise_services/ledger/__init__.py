"""The ledger: a service's materialized view of the event log, in DuckDB."""

from leafwise_services.ledger.aggregates import TrialAggregates
from leafwise_services.ledger.batch_progress import BatchProgress
from leafwise_services.ledger.ledger import Ledger
from leafwise_services.ledger.snapshot import LedgerSnapshot

__all__ = ["BatchProgress", "Ledger", "LedgerSnapshot", "TrialAggregates"]
