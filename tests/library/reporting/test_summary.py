"""The summary's sentences on guardrails, secondary goals, changes, projections and money."""

from dataclasses import replace

import msgspec
import numpy as np
import polars as pl
import pytest

import leafwise
from leafwise import Experiment, Policy
from leafwise.data.counts import Counts
from leafwise.reporting.builder import build_report
from leafwise.reporting.dataset import AnalysisDataset
from leafwise.reporting.totals import ExperimentTotals
from leafwise.segmentation.segments import OfferChange, Segmentation
from leafwise_services.cli.output.reports import show_report

HISTORY = pl.DataFrame(
    [("a", 20_000, 600, 40, 100), ("b", 20_000, 800, 140, 104)],
    ["offer", "impressions", "conversions", "unsubscribe", "share"],
    orient="row",
)


def make_experiment(**fields):
    return Experiment.from_dict({"name": "x", "goal": "order", "offers": ["a", "b"]} | fields)


def build_report_with_fit(units, pending_count, **fit_fields):
    experiment = make_experiment()
    counts = Counts(
        covariates=np.empty((len(units), 0)),
        offer=np.arange(len(units)),
        units=np.array(units, float),
        conversions=np.array(units) / 10,
    )
    fit = msgspec.structs.replace(Segmentation.create_uniform_prior(experiment), **fit_fields)
    totals = replace(
        ExperimentTotals.from_counts(experiment, counts),
        unit_count=200,
        trial_count=200,
        pending_count=pending_count,
    )
    policy = Policy(experiment, fit, batch=1, salt="")
    return build_report(AnalysisDataset(experiment, counts), policy, totals, {}, final=False)


def test_summary_has_secondary_goals():
    experiment = make_experiment(secondary_goals=["unsubscribe", "share"])
    summary = " ".join(leafwise.analyze(experiment, HISTORY, randomized=True).summary)
    assert "'b' has a rate of 'unsubscribe' that is 0.5 points higher than 'a'" in summary
    assert "No difference between offers is shown in 'share'." in summary


def test_summary_opens_with_violated_guardrail(capsys):
    experiment = make_experiment(guardrails=[{"goal": "unsubscribe", "max_increase": 0.001}])
    report = leafwise.analyze(experiment, HISTORY, randomized=True)
    [result] = report.guardrails
    assert (result.offer, result.violated) == ("b", True)
    assert [offer.suspended for offer in report.offers] == [False, True]
    assert report.summary[0].startswith("'b' is suspended: its rate of 'unsubscribe' is 0.5 points")
    assert sum("unsubscribe" in sentence for sentence in report.summary) == 1
    assert all(check.ok for check in report.checks)
    show_report(report)
    output = capsys.readouterr().out
    assert "b (suspended)" in output
    assert "Guardrails, in percentage points" in output


def test_summary_names_changed_offer(capsys):
    report = build_report_with_fit([100, 100], 0, changes=(OfferChange(1, 7, 0.5, 0.99),))
    assert [(change.offer, change.batch) for change in report.changes] == [("b", 7)]
    assert report.summary[0].startswith("'b' has changed: since about batch 7")
    assert "fallen to 0.5 times" in report.summary[0]
    show_report(report)
    assert "Offers that have changed" in capsys.readouterr().out


def analyze_open_windows(offers, amounts=(None, None)):
    """Analyze 1,000 trials per offer at rates of 10% and 20%, with conversions after a minute."""
    start = 1.8e9
    rows = [
        (offer, start, start + 60 if index < count else None, amount if index < count else None)
        for offer, count, amount in zip("ab", (100, 200), amounts, strict=True)
        for index in range(1000)
    ]
    columns = {"offer": str, "decided_at": float, "converted_at": float, "value": float}
    frame = pl.DataFrame(rows, columns, orient="row")
    return leafwise.analyze(make_experiment(offers=offers, cost=0.5), frame, as_of=start + 80_000)


@pytest.mark.parametrize(
    ("offers", "amounts"),
    [
        ([{"name": "a", "value": 25}, {"name": "b", "value": 5}], (None, None)),
        ([{"name": "a", "margin": 0.5}, {"name": "b", "margin": 0.125}], (50, 40)),
    ],
)
def test_projections_are_ranked_by_profit(offers, amounts):
    report = analyze_open_windows(offers, amounts)
    assert [delay.projected_profit for delay in report.delays] == pytest.approx([2, 0.5], rel=0.05)
    assert report.summary[1].startswith("The highest projected profits per unit are 'a' ")


def test_summary_labels_projections_while_every_window_is_open(capsys):
    report = analyze_open_windows(["a", "b", "unserved"])
    assert [delay.offer for delay in report.delays] == ["a", "b"]
    assert "projected conversion rates are 'b' 20." in report.summary[1]
    assert report.incremental_profit.reason == "no unit's window has closed yet"
    show_report(report)
    assert "projected rate" in capsys.readouterr().out


def test_best_offer_means_are_in_money():
    offers = [
        {"name": "a", "lifetime_value": 2},
        {"name": "b", "lifetime_value": 1, "info_value": 10},
    ]
    experiment = make_experiment(
        offers=offers, objective="best_offer", cost=0.03, batches={"size": 40_000, "count": 1}
    )
    report = leafwise.analyze(experiment, HISTORY.drop("unsubscribe", "share"), randomized=True)
    assert report.pick == "b"
    assert [offer.mean for offer in report.offers] == pytest.approx([0.03, 0.01], abs=0.002)
    assert report.expected_loss == pytest.approx(0, abs=1e-6)
    assert report.expected_profit_loss == pytest.approx(0.02, abs=0.002)


def test_summary_has_no_rates_before_any_trial_is_mature():
    # Units whose first decision was no offer can be pending without being in `units`.
    report = build_report_with_fit([], 230)
    assert report.summary == ["Nothing is known yet: every unit's window of 1d is still open."]
