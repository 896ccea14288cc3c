"""Spend aggregation for the experiments that have a budget."""

from collections.abc import Callable
from itertools import count

import msgspec

from leafwise.core.persistence import FORMAT_VERSION
from leafwise.experiment import Experiment
from leafwise_services.contracts.event_records import SpendSnapshot
from leafwise_services.contracts.policy_records import filter_readable_versions
from leafwise_services.contracts.ports import PolicyStore
from leafwise_services.ledger import Ledger
from leafwise_services.runtime.clock import Clock


class BudgetMonitor:
    def __init__(self, ledger: Ledger, store: PolicyStore, clock: Clock) -> None:
        self._ledger = ledger
        self._store = store
        self._clock = clock
        self._serial_numbers = count()
        self._cache: dict[str, tuple[object, tuple[float, float]]] = {}  # key, (total, today)

    def get_spend_snapshot(self, experiment: Experiment) -> SpendSnapshot | None:
        """Return the spend in the rows that the ledger has consumed, or None without a budget."""
        if experiment.budget is None:
            return None
        day_start, _ = experiment.budget.get_day_bounds(self._clock())
        cache_key = (day_start, self._ledger.offsets)
        cached_key, sums = self._cache.get(experiment.name, (None, (0.0, 0.0)))
        if cached_key != cache_key:
            with self._ledger.open_snapshot() as snapshot:
                sums = snapshot.sum_spend(experiment, day_start)
            self._cache[experiment.name] = (cache_key, sums)
        total, today = sums
        return SpendSnapshot(FORMAT_VERSION, total, today, day_start, next(self._serial_numbers))

    def publish_spend_snapshots(self, record_spend: Callable[[str, SpendSnapshot], None]) -> None:
        """Write each budgeted experiment's spend to the store, then pass it to `record_spend`.

        The callback runs even if the store fails, so that a spent budget still stops allocators.
        """
        versions = filter_readable_versions(self._ledger.policy_versions)
        if any(version.experiment.budget for version in versions.values()):
            self._ledger.consume_log()
        spend_by_name = {
            name: spend
            for name, version in filter_readable_versions(self._ledger.policy_versions).items()
            if (spend := self.get_spend_snapshot(version.experiment))
        }
        try:
            for name, spend in spend_by_name.items():
                self._store.put_spend_snapshot(name, msgspec.json.encode(spend))
        finally:
            for name, spend in spend_by_name.items():
                record_spend(name, spend)
