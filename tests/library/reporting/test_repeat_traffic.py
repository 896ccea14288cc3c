"""The report on counts with repeat trials, clustered observations and lost events."""

import re
from dataclasses import replace

import numpy as np
import pytest

from leafwise import Experiment, Policy
from leafwise.data.counts import Counts
from leafwise.models import fit_model
from leafwise.reporting.builder import LiveStatus, build_report, update_live_fields
from leafwise.reporting.dataset import AnalysisDataset
from leafwise.reporting.lost_events import check_lost_events
from leafwise.reporting.number_text import format_significant
from leafwise.reporting.totals import EventGroup, ExperimentTotals
from leafwise_services.analysis.dashboard.rendering import render_standalone_page
from leafwise_services.analysis.dashboard.view_model import ReportViewModel
from leafwise_services.cli.output.reports import show_report

COST = 0.05


def make_experiment(**fields):
    return Experiment.from_dict(
        {"name": "x", "goal": "Order", "offers": ["a", "b"], "cost": COST} | fields
    )


def make_counts(units, conversions, offer=(0, 1), **fields):
    """Return rows of randomized trials with one impression each. `fields` are broadcast."""
    units, conversions = np.array(units, float), np.array(conversions, float)
    fields = {"randomized": True, "probability": 0.5} | fields
    return Counts(
        covariates=np.empty((len(units), 0)),
        offer=np.array(offer),
        units=units,
        conversions=conversions,
        spend=COST * units,
        spend_squared=COST**2 * units,
        converted_spend=COST * conversions,
        value=conversions,
        value_squared=conversions,
        **{name: np.broadcast_to(value, len(units)) for name, value in fields.items()},
    )


def build_test_report(experiment, counts, events=(), secondary_counts=None):
    """Return a final report and its policy."""
    dataset = AnalysisDataset(experiment, counts)
    fit = fit_model(experiment, dataset.training_trials)
    policy = Policy(experiment, fit, batch=1, salt="", finished=True)
    totals = ExperimentTotals.from_counts(experiment, counts)
    live_status = LiveStatus(0.0, list(events), is_overdue=False)
    report = build_report(
        dataset, policy, totals, secondary_counts or {}, final=True, live_status=live_status
    )
    return report, policy


def make_conversion_group(offer, goal="order", **counts):
    return EventGroup(type="conversion", goal=goal, offer=offer, **counts)


ONE_VISIT_COUNTS = make_counts([200, 200], [20, 60])
# The same units. Each returns in nine later windows, without converting.
REPEAT_COUNTS = Counts.concatenate(
    [
        replace(ONE_VISIT_COUNTS, is_trial=np.zeros(2, bool)),
        replace(ONE_VISIT_COUNTS, is_observation=np.zeros(2, bool)),
        make_counts([1800, 1800], [0, 0], randomized=False, is_observation=False, is_repeat=True),
    ]
)


def test_totals_use_trials_and_tests_use_observations():
    one_visit, repeated = (
        build_test_report(make_experiment(), counts, secondary_counts={"signup": counts})[0]
        for counts in (ONE_VISIT_COUNTS, REPEAT_COUNTS)
    )
    assert (one_visit.units, one_visit.trials, one_visit.profit) == (400, 400, 60)
    assert (repeated.units, repeated.trials, repeated.profit) == (400, 4000, -120)
    assert (repeated.impressions, repeated.spend, repeated.randomized_units) == (4000, 200, 400)
    [batch] = repeated.batches
    assert (batch.units, batch.observations, batch.profit) == (4000, 400, -120)
    for offers in (repeated.offers, repeated.secondary[0].offers):
        assert [(offer.units, offer.conversions) for offer in offers] == [(2000, 20), (2000, 60)]
    assert repeated.secondary[0].effects == repeated.effects
    for field in ("effects", "profit_effects", "segment_effects", "policy_value", "checks"):
        assert getattr(repeated, field) == getattr(one_visit, field), field


def test_incremental_profit_covers_first_windows():
    offers = [{"name": "a", "control": True}, "b"]
    report, _ = build_test_report(make_experiment(offers=offers), REPEAT_COUNTS)
    result = report.incremental_profit
    assert (result.estimate, result.baseline, result.observations) == (40, "a", 400)
    assert result.first_windows_only
    assert "in each unit's first 1d." in report.summary[-2]


def test_resampled_repeat_trials_are_observed_per_decision():
    rounds = [
        make_counts(
            [200, 200],
            [20, 60],
            batch=batch,
            is_repeat=batch > 0,
            is_observation=True,
            cluster=[0, 1],
        )
        for batch in range(2)
    ]
    experiment = make_experiment(offers=[{"name": "a", "control": True}, "b"])
    report, _ = build_test_report(experiment, Counts.concatenate(rounds))
    assert (report.observed_per, report.incremental_profit.observations) == ("decision", 800)
    assert "first 1d" not in " ".join(report.summary)


def test_one_visit_dataset_shares_arrays_with_its_counts():
    dataset = AnalysisDataset(make_experiment(), ONE_VISIT_COUNTS)
    for counts in (dataset.raw_trials, dataset.observations, dataset.training_trials):
        assert np.shares_memory(counts.units, ONE_VISIT_COUNTS.units)


def test_totals_count_only_unserved_units_as_no_offer():
    no_offers = make_counts([30, 7], [0, 0], offer=(2, 2), is_observation=[True, False])
    unshown = make_counts([5, 5], [0, 0], shown=False)
    counts = Counts.concatenate([REPEAT_COUNTS, no_offers, unshown])
    totals = ExperimentTotals.from_counts(make_experiment(), counts)
    assert (totals.unit_count, totals.trial_count) == (410, 4010)
    assert (totals.no_offer_count, totals.impression_count) == (30, 4000)


def test_best_offer_posterior_uses_trials():
    experiment = make_experiment(objective="best_offer", batches={"size": 400, "count": 1})
    dataset = AnalysisDataset(experiment, REPEAT_COUNTS)
    policy = Policy(experiment, dataset.get_fit_before_batch(0), batch=0, salt="")
    totals = ExperimentTotals.from_counts(experiment, REPEAT_COUNTS)
    report = build_report(dataset, policy, totals, {}, final=False)
    assert report.offers[1].mean == pytest.approx(0.03 - COST, abs=2 * report.offers[1].sd)
    assert report.effects[0].difference == pytest.approx(0.2)
    assert "per trial" in report.summary[1]


def test_profit_is_in_money():
    offers = [{"name": name, "lifetime_value": 0.2, "info_value": 10} for name in "ab"]
    report, policy = build_test_report(make_experiment(offers=offers), ONE_VISIT_COUNTS)
    assert (report.profit, report.batches[0].profit) == (80 * 0.2 - 20, 80 * 0.2 - 20)
    assert report.profit_effects[0].difference == pytest.approx(0.2 * 0.2)
    assert report.policy_value.ips.value == pytest.approx(0.3 * 0.2 - COST, abs=1e-3)
    assert report.benchmarks.oracle.plug_in_delta == pytest.approx(-0.1 * 0.2)
    # The model serves 'b', which earns 0.01 a unit and is unlikely to lose money.
    assert 0 < report.expected_profit_loss < 0.001
    assert report.segments[0].no_offer_probability == 0
    assert "is -4.00. That is with `info_value` at 1" in report.summary[-2]
    assert "whereas the policy compares" in report.summary[-2]
    assert "−4 <small>with info_value at 1" in render_standalone_page(report, policy)


def test_outputs_distinguish_units_from_trials(capsys):
    report, policy = build_test_report(make_experiment(), REPEAT_COUNTS)
    summary = " ".join(report.summary)
    assert "no offer pays" in summary
    assert "only each unit's first 1d. The model also learns from the 3,600 repeat" in summary
    assert "The profit over 4,000 mature trials is -120.00." in report.summary
    show_report(report)
    assert "400 units had 4,000 trials" in capsys.readouterr().out
    page = render_standalone_page(report, policy)
    assert re.search(r"<dt>Profit so far</dt><dd>−120\s*<", page)
    assert "<dt>Trials</dt><dd>4,000" in page


def test_summary_has_findings_while_every_unit_has_a_pending_trial():
    report, policy = build_test_report(make_experiment(), REPEAT_COUNTS)
    report.pending = report.units
    summary = update_live_fields(report, policy, LiveStatus(1.0, [], is_overdue=False)).summary
    assert summary[0].startswith("'b' converts 20 points more than 'a'")


def test_dashboard_gain_is_summed_over_observations():
    second_batch = [
        make_counts([50, 50], [5, 15], batch=1, probability=[0.1, 0.9]),
        make_counts([400], [120], offer=[1], batch=1, probability=0.9, randomized=False),
        make_counts([900, 900], [0, 0], batch=1, is_observation=False, is_repeat=True),
    ]
    counts = Counts.concatenate([REPEAT_COUNTS, *second_batch])
    view_model = ReportViewModel(*build_test_report(make_experiment(), counts))
    assert view_model.profit_gain == pytest.approx(400 * (0.3 - 0.2))


def make_clustered_counts(copy_count):
    """Return 200 units, each with `copy_count` identical observations of every offer and batch."""
    rng = np.random.default_rng(0)
    clusters, batches, offers, is_randomized = np.indices((200, 2, 2, 2)).reshape(4, -1)
    is_randomized = (is_randomized == 1) | (batches == 0)
    is_shown = rng.random(len(offers)) < 0.8
    is_converted = is_shown & (rng.random(len(offers)) < 0.3)
    return make_counts(
        np.full(len(offers), copy_count),
        copy_count * is_converted,
        offers,
        batch=batches,
        randomized=is_randomized,
        shown=is_shown,
        cluster=clusters,
        is_repeat=batches > 0,
        is_observation=True,
    )


def list_interval_widths(report):
    estimates = [*report.effects, *report.profit_effects, *report.revenue_effects]
    if not report.pick:
        estimates += [*report.segment_effects, report.policy_value.ips]
        estimates += [report.benchmarks.scientist, report.benchmarks.marketer]
    return [estimate.high - estimate.low for estimate in estimates]


def test_repeating_each_observation_does_not_narrow_intervals():
    experiment = make_experiment(assignment_ttl="0s")
    once, repeated = (
        build_test_report(experiment, make_clustered_counts(copy_count))[0]
        for copy_count in (1, 100)
    )
    # Independent observations would give a ratio of 0.1.
    assert list_interval_widths(repeated) == pytest.approx(list_interval_widths(once), rel=0.2)
    assert not any(effect.significant for effect in repeated.effects + repeated.profit_effects)
    assert "randomized decisions" in " ".join(repeated.summary)

    unclustered, _ = build_test_report(
        experiment, replace(make_clustered_counts(100), cluster=None)
    )
    assert unclustered.effects[0].significant


def test_one_heavy_unit_fails_no_check():
    # It comes in batch 1, always converts on offer a, and never sees offer b.
    heavy_unit = make_counts([300, 300], [300, 0], batch=1, shown=[True, False], cluster=255)
    counts = Counts.concatenate([make_clustered_counts(1), heavy_unit])
    experiment = make_experiment(assignment_ttl="0s")
    failed_checks = [
        [check.name for check in build_test_report(experiment, rows)[0].checks if not check.ok]
        for rows in (counts, replace(counts, cluster=None))
    ]
    assert failed_checks == [[], ["drift", "show_rates"]]


def test_best_offer_effects_allow_for_clustering():
    experiment = make_experiment(
        assignment_ttl="0s", objective="best_offer", batches={"size": 800, "count": 2}
    )
    once, repeated = (
        build_test_report(experiment, make_clustered_counts(copy_count))[0]
        for copy_count in (1, 100)
    )
    assert list_interval_widths(repeated) == pytest.approx(list_interval_widths(once), rel=0.2)


def test_clustered_folds_share_no_unit():
    counts = Counts.concatenate([make_clustered_counts(3), ONE_VISIT_COUNTS])
    dataset = AnalysisDataset(make_experiment(assignment_ttl="0s"), counts)
    first, second = (fold.counts for fold in dataset.cross_fit_folds)
    assert set(first.cluster) & set(second.cluster) == {-1}
    assert first.units.sum() + second.units.sum() == counts.units.sum()
    assert dataset.first_batch_fold.counts is second


@pytest.mark.parametrize(
    ("groups", "expected_message"),
    [
        (
            [
                make_conversion_group("a", accepted=900, late=10),
                make_conversion_group("b", accepted=10, late=40),
            ],
            "5% of conversions on the goal 'order' are late: 80% for 'b'. Lengthen `window`",
        ),
        (
            [
                EventGroup(type="impression", goal=None, offer="a", accepted=10**6),
                make_conversion_group("a", accepted=70, duplicate=1000),
                make_conversion_group(None, unmatched=30),
            ],
            "30% of conversions are unmatched",
        ),
        (
            [
                make_conversion_group("a", accepted=10**6),
                EventGroup(type="refund", goal="order", offer="a", accepted=9, rejected=1),
            ],
            "10% of refunds are rejected",
        ),
        (
            [
                make_conversion_group("a", "signup", accepted=10**6),
                *(make_conversion_group(offer, accepted=1, late=1) for offer in "abcde"),
            ],
            "are late: 50% for 'a', 50% for 'b', 50% for 'c', and over 20% for 2 more.",
        ),
    ],
    ids=["one late offer", "many impressions", "refunds", "another goal"],
)
def test_lost_events_are_not_diluted_by_other_events(groups, expected_message):
    check = check_lost_events(groups)
    assert not check.ok
    assert expected_message in check.message


@pytest.mark.parametrize(
    "groups",
    [
        [],
        [make_conversion_group("a", accepted=1, late=3)],
        [make_conversion_group("a", accepted=200), make_conversion_group("b", accepted=5, late=5)],
        [make_conversion_group(offer, accepted=9000, late=1000) for offer in "ab"],
        [EventGroup(type="refund", goal="order", offer=None, unmatched=2)],
    ],
)
def test_few_lost_events_pass(groups):
    assert check_lost_events(groups).ok


@pytest.mark.parametrize("objective", ["profit", "best_offer"])
def test_summary_warns_before_naming_winner_over_late_offer(objective):
    experiment = make_experiment(objective=objective, batches={"size": 400, "count": 1})
    groups = [
        make_conversion_group("a", accepted=20, late=80),
        make_conversion_group("b", accepted=60),
        make_conversion_group("b", "signup", late=60),
    ]
    report, policy = build_test_report(experiment, ONE_VISIT_COUNTS)
    assert "late" not in " ".join(report.summary)
    updated = update_live_fields(report, policy, LiveStatus(0.0, groups, is_overdue=False))
    assert updated == build_test_report(experiment, ONE_VISIT_COUNTS, groups)[0]
    assert updated.summary[0].startswith("Many conversions are late: 80% for 'a'. ")
    assert updated.summary[-1].endswith("failed: lost_events.")
    assert (updated.events.received, updated.events.late) == (220, 140)
    if objective == "profit":
        assert updated.summary[1].endswith("without the late conversions of 'a'.")


def test_summary_separates_profit_of_trials_that_were_not_shown():
    shown = make_counts([2000, 2000], [20, 20])
    unshown = make_counts([8000, 8000], [100, 100], shown=False)
    no_spend = dict.fromkeys(("spend", "spend_squared", "converted_spend"), np.zeros(2))
    counts = Counts.concatenate([shown, replace(unshown, **no_spend)])
    report, _ = build_test_report(make_experiment(), counts)
    assert (report.profit, report.shown_profit) == (40, -160)
    summary = " ".join(report.summary)
    assert "no offer pays" in summary
    assert "was shown is -160.00" in summary
    assert "The other 200.00 came from people who were not shown" in summary
    assert "exploration" not in summary


def test_summary_has_no_exponent():
    summaries = [
        " ".join(build_test_report(experiment, counts)[0].summary)
        for experiment, counts in (
            (make_experiment(), make_counts([2, 2], [1, 1])),
            (
                make_experiment(offers=[{"name": "a"}, {"name": "b", "value": 1e5}]),
                ONE_VISIT_COUNTS,
            ),
        )
    ]
    assert "earns 30,000 more profit" in summaries[1]
    assert not any("e+" in summary for summary in summaries)


@pytest.mark.parametrize(
    ("value", "expected"),
    [(99.7, "100"), (12_345.6, "12,000"), (-0.0000123, "-0.000012"), (-1e-17, "0"), (0.5, "0.5")],
)
def test_format_significant(value, expected):
    assert format_significant(value, 2) == expected
