"""`leafwise replay`: estimate the profit of adaptive allocation on a past randomized experiment."""

from itertools import count, islice

import numpy as np
from pydantic import BaseModel

from leafwise.core import limits
from leafwise.core.errors import BadInput
from leafwise.experiment import Experiment
from leafwise.files import Observations
from leafwise.policy.summary import SegmentSummary
from leafwise.simulation.campaign import ProgressCallback
from leafwise.simulation.profit_totals import ProfitTotals
from leafwise.simulation.replay import ReplaySample
from leafwise_services.campaigns.driver import BatchResult, CampaignDriver, run_embedded_campaign


class ReplayResult(BaseModel):
    rows: int  # units in the file, without repeat trials
    used: int  # units kept by the replay
    profit_per_unit: float
    uniform_profit_per_unit: float
    money_per_unit: float  # this field and the next are profits with `info_value` at 1
    uniform_money_per_unit: float
    batches: list[BatchResult]
    segments: list[SegmentSummary]
    notes: list[str]


def run_replay(
    experiment: Experiment,
    history: Observations,
    seed: int,
    on_progress: ProgressCallback = lambda *_: None,
) -> ReplayResult:
    """Replay `history` through embedded services.

    Args:
        experiment: The spec to evaluate. It must set a batch size.
        history: The units of the past randomized experiment.
        seed: The seed for the replay sample and the assignment salt.
        on_progress: Receives the number of units consumed, and the total.
    """
    if experiment.batches.get_batch_size(0) is None:
        raise BadInput("batches.size: replay cannot close batches by `every`; set a size as well")
    sample = ReplaySample.from_observations(experiment, history, np.random.default_rng(seed))
    experiment, schedule = sample.experiment, experiment.batches
    batch_sizes = (schedule.get_batch_size(batch) or 0 for batch in islice(count(), schedule.count))
    # Each row becomes a new unit, whose decision must equal its preview. Delays are not replayed,
    # so a batch must stay open until all its conversions have been sent.
    edits = {"assignment_ttl": "forever", "open_windows": "wait"}
    with run_embedded_campaign(experiment.model_copy(update=edits), seed) as campaign:
        stream = _ReplayStream(sample, campaign)

        def run_batch(_: int, size: int) -> ProfitTotals | None:
            totals = ProfitTotals(experiment)
            while totals.unit_count < size and not stream.is_exhausted:
                stream.replay_units(size - totals.unit_count, totals)
                on_progress(stream.position, len(sample))
            return totals if totals.unit_count else None

        on_progress(0, len(sample))
        batches = campaign.run_batches(batch_sizes, run_batch)
        on_progress(stream.position, stream.position)
        report = campaign.get_report()
    if not batches:
        raise BadInput(
            f"none of the {len(sample):,} units' offers matched the allocator's assignment; "
            "replay needs more rows"
        )

    used_count = sum(batch.units for batch in batches)
    return ReplayResult(
        rows=round(sample.observations.units.sum()),
        used=used_count,
        profit_per_unit=sum(batch.profit for batch in batches) / used_count,
        uniform_profit_per_unit=sample.compute_uniform_profit(),
        money_per_unit=sum(batch.money for batch in batches) / used_count,
        uniform_money_per_unit=sample.compute_uniform_profit(monetary=True),
        batches=batches,
        segments=report.segments,
        notes=[
            *history.notes,
            *_build_outcome_notes(sample, history),
            *_build_notes(experiment, sample.observations, batches),
            *report.notes,
        ],
    )


class _ReplayStream:
    """A cursor that sends past units to the allocator, and keeps those whose offer matches."""

    def __init__(self, sample: ReplaySample, campaign: CampaignDriver) -> None:
        self.position = 0
        self._sample = sample
        self._campaign = campaign

    @property
    def is_exhausted(self) -> bool:
        return self.position == len(self._sample)

    def replay_units(self, requested_count: int, totals: ProfitTotals) -> None:
        """Keep up to `requested_count` more units, and add their outcomes to `totals`.

        Decisions are previewed first, so that a discarded unit is not logged. Deferred exposure is
        not enough: a control offer needs no confirmation, so discarded units would dilute it.
        """
        sample, campaign = self._sample, self._campaign
        preview_count = min(
            len(sample.experiment.offers) * (requested_count + 20), limits.MAX_BULK_ITEMS
        )
        previewed_indices = np.arange(
            self.position, min(self.position + preview_count, len(sample))
        )
        previewed_offers = campaign.request_decisions(
            previewed_indices.astype(str).tolist(),
            sample.get_contexts(previewed_indices),
            "preview",
        )
        is_match = sample.get_match_mask(previewed_indices, previewed_offers)
        kept_indices = previewed_indices[is_match][:requested_count]
        is_filled = len(kept_indices) == requested_count
        last_index = kept_indices[-1] if is_filled else previewed_indices[-1]
        self.position = int(last_index) + 1

        unit_ids = kept_indices.astype(str)
        offers = campaign.request_decisions(unit_ids.tolist(), sample.get_contexts(kept_indices))
        has_offer = offers != sample.experiment.no_offer_index
        has_outcome = offers == sample.get_logged_offers(kept_indices)
        converted = sample.converted[kept_indices] & has_outcome
        costs = sample.get_observed_costs(kept_indices)
        has_observed_cost = ~np.isnan(costs) & has_offer
        cost_unit_ids = unit_ids[has_observed_cost].tolist()
        observed_costs = costs[has_observed_cost].tolist()
        campaign.send_impression_costs(dict(zip(cost_unit_ids, observed_costs, strict=True)))
        rows = sample.row_indices[kept_indices]
        amounts = sample.row_amounts[rows[converted]]
        campaign.send_conversions(unit_ids[converted].tolist(), amounts.tolist())
        for goal, has_reached_goal in sample.guardrail_conversions.items():
            goal_unit_ids = unit_ids[has_reached_goal[kept_indices] & has_outcome]
            campaign.send_conversions(goal_unit_ids.tolist(), goal=goal)
        totals.add_outcomes(offers, converted, costs, sample.counted_row_amounts[rows])


def _build_outcome_notes(sample: ReplaySample, history: Observations) -> list[str]:
    """Return the notes on outcomes that the replay lacks."""
    notes = [
        f"The file has no column for {guardrail.goal!r}, so its guardrail cannot act."
        for guardrail in sample.experiment.guardrails
        if guardrail.goal not in sample.guardrail_conversions
    ]
    is_no_offer_assumed = (
        sample.no_offer_mask is not None and sample.experiment.can_measure_no_offer
    )
    if is_no_offer_assumed and history.no_offer and history.no_offer.conversions.any():
        notes.append(
            "Units that got no offer converted, but are not replayed: that needs some that got it "
            "at random, with a logged probability. The replay takes no offer to earn 0, which "
            "favors sending an offer."
        )
    return notes


def _build_notes(
    experiment: Experiment, history: Observations, batches: list[BatchResult]
) -> list[str]:
    notes = []
    if history.probability is None and history.randomized is None:
        notes.append(
            "The file does not say how its offers were assigned, so they are taken as random. "
            "If a platform chose who saw what, these estimates are not valid."
        )
    elif history.probability is None and history.randomized is not None:
        excluded_count = history.units[~history.randomized].sum()
        if excluded_count:
            notes.append(f"Left out {excluded_count:,.0f} units that were not randomized.")
    last_batch, schedule = batches[-1], experiment.batches
    is_last_batch_partial = last_batch.units != schedule.get_batch_size(last_batch.batch)
    if is_last_batch_partial or len(batches) < (schedule.count or 0):
        notes.append(
            f"The file ran out after {last_batch.units:,} units of batch {last_batch.batch}."
        )
    return notes
