"""Selection of the batches that may be due, at a cost that is independent of the ledger's size."""

import time
from collections import Counter
from math import inf
from typing import NamedTuple

from leafwise_services.contracts.event_records import IMPORTS_TOPIC
from leafwise_services.contracts.policy_records import PolicyVersion
from leafwise_services.ledger import LedgerSnapshot, batch_schedule

_BUSY_ROW_COUNT = 100  # in one poll
_SMALL_BATCH_FRACTION = 0.02
_IDLE_TIME_RATIO = 4  # of the delay before an exact count to the previous count's duration
# Information can take days to reach a batch's size, so the delay also grows with the time waited.
_IDLE_SHARE_OF_WAIT = 0.05
_MAX_IDLE_TIME_RATIO = 100
_MAX_IDLE_SECONDS = 30.0


class _RowThreshold(NamedTuple):
    cache_key: object
    row_count: float  # the batch cannot be full while the experiment has fewer rows


class _CountSchedule(NamedTuple):
    """The exact counts of one policy record. Times are monotonic."""

    sequence: int
    first_at: float
    next_at: float


class BatchMonitor:
    """Skips a batch that lacked n units until n more rows have arrived. Not thread-safe."""

    def __init__(self) -> None:
        # True if the last poll read at least _BUSY_ROW_COUNT rows, and under 2% of each batch size.
        self.should_back_off = False
        self._offsets: object = None
        self._row_counts = Counter[str]()
        self._thresholds: dict[str, _RowThreshold] = {}
        self._schedules: dict[str, _CountSchedule] = {}

    def find_refit_candidates(
        self, snapshot: LedgerSnapshot, versions: list[PolicyVersion], now: float
    ) -> list[PolicyVersion]:
        """Return those of `versions` that are finished, overdue at `now`, or possibly full."""
        new_row_counts = Counter[str]()
        if snapshot.offsets != self._offsets:
            new_row_counts.update(snapshot.count_rows_by_experiment(self._row_counts.total()))
        self._row_counts += new_row_counts
        self._offsets = snapshot.offsets
        self.should_back_off = new_row_counts.total() >= _BUSY_ROW_COUNT and all(
            new_row_counts[version.record.experiment]
            < _SMALL_BATCH_FRACTION * _get_target_size(version)
            for version in versions
        )
        return [
            version
            for version in versions
            if version.policy.finished
            or batch_schedule.is_batch_overdue(version, now)
            or self._may_be_full(snapshot, version)
        ]

    def is_refit_due(
        self, snapshot: LedgerSnapshot, version: PolicyVersion, as_of: float, now: float
    ) -> bool:
        """Apply `batch_schedule.is_refit_due`, but spend a bounded share of the time on it.

        With repeat visits, rows fill a batch long before trials do, so each poll would count.
        """
        name, start_time = version.record.experiment, time.monotonic()
        schedule = self._schedules.get(name)
        if schedule is None or schedule.sequence != version.record.sequence:
            schedule = _CountSchedule(version.record.sequence, start_time, start_time)
        if start_time < schedule.next_at:
            return False
        if batch_schedule.is_refit_due(snapshot, version, as_of, now):
            return True
        duration = time.monotonic() - start_time
        idle_seconds = _IDLE_TIME_RATIO * duration
        if version.experiment.learns_from_open_windows:
            backoff_seconds = _IDLE_SHARE_OF_WAIT * (start_time - schedule.first_at)
            limit_seconds = min(_MAX_IDLE_TIME_RATIO * duration, _MAX_IDLE_SECONDS)
            idle_seconds = max(idle_seconds, min(backoff_seconds, limit_seconds))
        self._schedules[name] = schedule._replace(next_at=start_time + duration + idle_seconds)
        return False

    def _may_be_full(self, snapshot: LedgerSnapshot, version: PolicyVersion) -> bool:
        name = version.record.experiment
        import_offsets = [
            end for partition, end in snapshot.offsets.items() if partition.topic == IMPORTS_TOPIC
        ]
        cache_key = (version.record.sequence, import_offsets)
        threshold = self._thresholds.get(name)
        if threshold is None or threshold.cache_key != cache_key:
            progress = snapshot.get_batch_progress(version, inf, upper_bound=True)
            max_unit_count = max(progress.unit_count, progress.newly_mature_count)
            row_count = self._row_counts[name] + _get_target_size(version) - max_unit_count
            threshold = self._thresholds[name] = _RowThreshold(cache_key, row_count)
        return self._row_counts[name] >= threshold.row_count


def _get_target_size(version: PolicyVersion) -> float:
    """Return the unit count at which the open batch closes, or infinity if no count closes it."""
    if version.policy.finished:
        return inf
    return version.experiment.batches.get_batch_size(version.record.batch) or inf
