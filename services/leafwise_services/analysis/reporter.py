"""Computing reports and off-policy evaluations from ledger snapshots."""

from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import pairwise
from typing import NamedTuple

from leafwise.data.auto_settings import resolve_auto_settings
from leafwise.experiment import Experiment
from leafwise.policy import Policy
from leafwise.reporting.builder import LiveStatus, build_report, update_live_fields
from leafwise.reporting.checks import STALE_POLICY_GRACE_SECONDS
from leafwise.reporting.dataset import AnalysisDataset, BatchStartState
from leafwise.reporting.off_policy import OffPolicyEvaluation, evaluate_rule
from leafwise.reporting.offers import summarize_delays
from leafwise.reporting.schemas import DelaySummary, Report
from leafwise.reporting.target_policy import RuleFile, build_probability_function
from leafwise.reporting.totals import EventGroup
from leafwise_services.contracts.policy_records import (
    PolicyVersion,
    filter_readable_versions,
    get_policy_version,
)
from leafwise_services.contracts.ports import Partition
from leafwise_services.ledger import (
    BatchProgress,
    Ledger,
    LedgerSnapshot,
    TrialAggregates,
    batch_schedule,
)
from leafwise_services.runtime.clock import Clock

LARGE_ROW_COUNT = 500_000  # an experiment with this many rows has a large report

_BATCH_START_CACHE_SIZE = 4096
_MAX_PROJECTION_AGE = 0.01  # of `window`; without new data, a younger projection is reused


class DataVersion(NamedTuple):
    """The ledger is append-only, so equal versions of an experiment have equal data."""

    sequence: int
    row_count: int
    outcome_version: tuple[int, ...]


@dataclass(frozen=True)
class ReportVersion:
    """A report, and what it was computed from."""

    report: Report
    policy_version: PolicyVersion
    progress: BatchProgress
    rejected: list[tuple[float, str, str]]  # the latest rejected events: time, reason and sample
    offsets: dict[Partition, int]
    data_version: DataVersion
    as_of: float
    next_maturity_time: float
    projected_at: float  # the watermark of `report.delays`

    def has_same_mature_units(self, as_of: float) -> bool:
        """Return whether the same units are mature at `as_of`; false if the clock stepped back."""
        return self.as_of <= as_of < self.next_maturity_time

    def is_current(self, offsets: dict[Partition, int], as_of: float) -> bool:
        # The `stale_policy` check depends on the time, so a report ages without new events.
        is_recent = as_of < self.as_of + STALE_POLICY_GRACE_SECONDS
        return self.offsets == offsets and is_recent and self.has_same_mature_units(as_of)


class Reporter:
    """Computes results that cover all events acknowledged before the call. Thread-safe."""

    def __init__(self, ledger: Ledger, clock: Clock) -> None:
        self._ledger = ledger
        self._clock = clock
        self._get_cached_batch_start = lru_cache(_BATCH_START_CACHE_SIZE)(self._read_batch_start)

    def may_be_current(self, report_version: ReportVersion) -> bool:
        """Check `report_version` without blocking, so ignoring events not yet consumed."""
        return report_version.is_current(self._ledger.offsets, self._clock())

    def compute_report(
        self, name: str, previous: ReportVersion | None, *, allow_large: bool
    ) -> ReportVersion | None:
        """Return `previous` itself if nothing has changed, and reuse its statistics if possible.

        Otherwise, return None for a large experiment unless `allow_large` is set.
        """
        as_of = self._ledger.sync_to_watermark(self._clock())
        if previous and previous.is_current(self._ledger.offsets, as_of):
            return previous
        with self._ledger.open_snapshot() as snapshot:
            current = self._get_snapshot_policy(snapshot, name)
            experiment, row_count = current.experiment, snapshot.count_rows(name)
            if row_count >= LARGE_ROW_COUNT and not allow_large:
                return None
            outcome_version = snapshot.get_outcome_version(experiment)
            version = DataVersion(current.record.sequence, row_count, outcome_version)
            events = self._count_events(snapshot, current)
            grace_cutoff = as_of - STALE_POLICY_GRACE_SECONDS
            is_overdue = batch_schedule.is_refit_due(snapshot, current, grace_cutoff, grace_cutoff)
            live_status = LiveStatus(as_of, events, is_overdue)
            rejected, offsets = snapshot.list_latest_rejections(), snapshot.offsets
            if (
                previous
                and previous.data_version == version
                and previous.has_same_mature_units(as_of)
            ):
                age_seconds = as_of - previous.projected_at
                if previous.report.pending and (
                    age_seconds > _MAX_PROJECTION_AGE * experiment.window_seconds
                ):
                    delays = _estimate_delays(snapshot, experiment, as_of)
                    report = previous.report.model_copy(update={"delays": delays})
                    previous = replace(previous, report=report, projected_at=as_of)
                report = update_live_fields(previous.report, current.policy, live_status)
                return replace(
                    previous, report=report, rejected=rejected, offsets=offsets, as_of=as_of
                )
            trials = snapshot.query_trials(experiment, as_of)
            secondary = {
                goal: snapshot.query_trials(experiment, as_of, goal).to_counts()
                for goal in experiment.secondary_goals
            }
            dataset = self._build_dataset(snapshot, trials, as_of)
            totals = snapshot.compute_totals(trials, as_of)
            del trials  # the groups take as much memory as their counts
            delays = _estimate_delays(snapshot, experiment, as_of)
            progress = snapshot.get_batch_progress(current, as_of)
            next_maturity = snapshot.get_next_maturity_time(experiment, as_of)
        report = build_report(
            dataset,
            current.policy,
            totals,
            secondary,
            final=current.is_final,
            live_status=live_status,
            delays=delays,
        )
        return ReportVersion(
            report=report,
            policy_version=current,
            progress=progress,
            rejected=rejected,
            offsets=offsets,
            data_version=version,
            as_of=as_of,
            next_maturity_time=next_maturity,
            projected_at=as_of,
        )

    def evaluate_rule(self, name: str, rule: RuleFile) -> OffPolicyEvaluation:
        as_of = self._ledger.sync_to_watermark(self._clock())
        with self._ledger.open_snapshot() as snapshot:
            experiment = self._get_snapshot_policy(snapshot, name).experiment
            dataset = self._build_dataset(snapshot, snapshot.query_trials(experiment, as_of), as_of)
        return evaluate_rule(dataset, build_probability_function(experiment, rule))

    def _count_events(self, snapshot: LedgerSnapshot, current: PolicyVersion) -> list[EventGroup]:
        readable = filter_readable_versions(self._ledger.policy_versions)
        return snapshot.count_events(current, [version.experiment for version in readable.values()])

    def _get_snapshot_policy(self, snapshot: LedgerSnapshot, name: str) -> PolicyVersion:
        """Return the snapshot's latest policy, which may be older than the ledger's."""
        latest = get_policy_version(self._ledger.policy_versions, name)
        encoded_record = snapshot.get_policy_record(name)
        return (
            latest
            if latest.encoded_record == encoded_record
            else PolicyVersion.from_bytes(encoded_record)
        )

    def _build_dataset(
        self, snapshot: LedgerSnapshot, trials: TrialAggregates, as_of: float
    ) -> AnalysisDataset:
        counts = trials.to_counts()
        experiment = resolve_auto_settings(trials.experiment, counts.select_trials())
        return AnalysisDataset(experiment, counts, partial(self._get_batch_start, experiment))

    def _get_batch_start(self, experiment: Experiment, batch: int) -> BatchStartState | None:
        if batch > self._ledger.policy_versions[experiment.name].record.batch:
            return None  # an import can contain batches after the current one
        current = self._ledger.policy_versions[experiment.name].record
        revision = current.sequence if batch == current.batch else None
        start_state = self._get_cached_batch_start(experiment.name, batch, revision)
        is_usable = list(start_state.explore_shares) == experiment.offer_names
        return start_state if is_usable else start_state._replace(fit=None)

    def _read_batch_start(self, name: str, batch: int, revision: int | None) -> BatchStartState:
        """Read the state at the start of `batch`.

        `revision` is only a cache key: it invalidates the entry when an open batch is revised.
        """
        with self._ledger.open_snapshot() as snapshot:
            versions = list(snapshot.iter_policy_versions(name, batch))
        first_policy = versions[0].policy
        shares = _compute_exploration_shares(first_policy)
        # Most revisions, such as a pause, repeat the previous policy, so it is not loaded again.
        has_constant_shares = all(
            version.record.policy == previous.record.policy
            or _compute_exploration_shares(version.policy) == shares
            for previous, version in pairwise(versions)
        )
        return BatchStartState(shares, first_policy.fit if batch else None, has_constant_shares)


def _estimate_delays(
    snapshot: LedgerSnapshot, experiment: Experiment, as_of: float
) -> list[DelaySummary]:
    if not experiment.learns_from_open_windows:
        return []
    return summarize_delays(experiment, snapshot.query_trial_ages(experiment, as_of).to_counts())


def _compute_exploration_shares(policy: Policy) -> dict[str, float]:
    shares = (policy.explore_probabilities / (policy.gamma or 1)).round(9).tolist()
    return dict(zip(policy.experiment.offer_names, shares, strict=False))
