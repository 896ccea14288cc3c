"""The ledger, the file reader and the simulators give the same counts for the same events."""

from io import BytesIO
from random import Random

import numpy as np
import polars as pl
import pytest

import leafwise
from leafwise.files import history_from_frame
from leafwise.files.aggregation import FileAggregate
from leafwise.offline.workflows import analyze_files, compute_remaining_budget, fit_next_policy
from leafwise.simulation.profit_totals import ProfitTotals
from leafwise.simulation.replay import ReplaySample
from leafwise_services.campaigns.file_import import import_files
from leafwise_services.campaigns.replay import run_replay
from support.api_client import HOUR_SECONDS, make_unit_ids, run_embedded_services

OFFERS = [{"name": "a", "value": 2, "cost": 0.125}, {"name": "b", "value": 3, "cost": 0.25}]
# These names are also headers that the export adds.
COLLIDING_FIELDS = {
    "covariates": [
        {"name": "is_repeat", "levels": ["yes", "no"]},
        {"name": "Unit Spend", "type": "number"},
        {"name": "cluster", "levels": ["x", "y"]},
    ],
    "secondary_goals": ["id", "times_shown"],
}


def send_visits(api, rng, unit_ids, request_id, **fields):
    """Bid for each of `unit_ids`, and win 70%. Of those, 30% convert on each goal."""
    context = {"is_repeat": "yes", "Unit Spend": 7, "cluster": "x"}
    api.decide_many(unit_ids, defer=True, request_id=request_id, context=context, **fields)
    shown_ids = [unit_id for unit_id in unit_ids if rng.random() < 0.7]
    api.send_impressions(shown_ids[::2], id=request_id)
    api.send_impressions(shown_ids[1::2], id=request_id, cost=0.5)
    api.clock.advance(60)
    for goal in ("click", *COLLIDING_FIELDS["secondary_goals"]):
        buyers = [unit_id for unit_id in shown_ids if rng.random() < 0.3]
        api.send_conversions(buyers, goal=goal, id=request_id, value=rng.randint(1, 40))


def create_experiment(api, **fields):
    return leafwise.Experiment.from_dict(api.apply_spec(offers=OFFERS, **fields)["spec"])


def download_export(api, file_format):
    return api.send_request("GET", f"/export?format={file_format}").content


@pytest.fixture(scope="module", params=["30d", "0s"])
def returning_traffic(request, tmp_path_factory):
    """Two batches in which units return within their window and after it. All are mature."""
    with run_embedded_services(tmp_path_factory.mktemp("data")) as api:
        experiment = create_experiment(api, assignment_ttl=request.param, **COLLIDING_FIELDS)
        rng, unit_ids = Random(0), make_unit_ids(400)
        send_visits(api, rng, unit_ids[:300], "first")
        send_visits(api, rng, unit_ids[:150], "second")
        send_visits(api, rng, unit_ids[100:200], "rotated", exclude=["a"])
        api.close_batch()
        send_visits(api, rng, unit_ids[200:], "later")
        api.advance_past_window()
        yield api, experiment, api.get_report()


def assert_reports_match(actual, expected):
    for field in ("units", "trials", "randomized_units", "impressions", "spend", "profit"):
        assert actual[field] == pytest.approx(expected[field]), field
    for field in ("offers", "effects", "profit_effects", "revenue_effects"):
        assert actual[field] == [pytest.approx(row) for row in expected[field]], field
    assert actual["batches"] == expected["batches"]
    for actual_goal, expected_goal in zip(actual["secondary"], expected["secondary"], strict=True):
        for field in ("offers", "effects", "revenue_effects"):
            assert actual_goal[field] == [pytest.approx(row) for row in expected_goal[field]], field


@pytest.mark.parametrize("file_format", ["csv", "parquet"])
def test_export_analysis_equals_live_report(returning_traffic, tmp_path, file_format):
    api, experiment, live_report = returning_traffic
    (tmp_path / "export").write_bytes(download_export(api, file_format))
    file = FileAggregate.from_file(experiment, tmp_path / "export")
    report, _ = analyze_files(experiment, [file], False, False)
    assert live_report["trials"] > live_report["units"] > 300
    assert_reports_match(report.model_dump(mode="json"), live_report)
    live_trials = pl.read_parquet(download_export(api, "parquet")).filter(converted=1)
    conversions = live_trials.group_by("unit_id", "offer").len()["len"]
    assert file.trials.repeat_conversion_pairs.sum() == (conversions * (conversions - 1)).sum() / 2


def test_export_sums_equal_live_report(returning_traffic):
    api, _, live_report = returning_traffic
    export = pl.read_csv(download_export(api, "csv")).drop_nulls("offer")
    assert len(export) == live_report["trials"]
    for header, field in (("converted", "conversions"), ("value", "value"), ("spend", "spend")):
        assert export[header].sum() == sum(offer[field] for offer in live_report["offers"])


def test_imported_export_gives_same_report(returning_traffic):
    api, experiment, live_report = returning_traffic
    file = FileAggregate.from_frame(experiment, pl.read_parquet(download_export(api, "parquet")))
    copy_api = api.for_experiment("copy")
    copy = create_experiment(copy_api, assignment_ttl=experiment.assignment_ttl, **COLLIDING_FIELDS)
    result = import_files(api.http, copy, [file], randomized=False)
    row_count = live_report["trials"] + file.counts.units @ (file.counts.offer == len(OFFERS))
    assert sum(batch.units for batch in result.batches) == row_count
    assert_reports_match(copy_api.get_report(), live_report)


def test_unit_with_pending_first_trial_is_exported_for_tests(api):
    experiment = create_experiment(api)
    unit_ids = make_unit_ids(200)
    api.decide_many(unit_ids)
    api.clock.advance(HOUR_SECONDS / 2)
    api.decide_many(unit_ids[:50])
    api.send_conversions(unit_ids[::5], value=10)
    api.clock.advance(HOUR_SECONDS / 2 + 1)
    export = pl.read_csv(BytesIO(download_export(api, "csv")))
    pending = export.filter("is_pending")
    assert (len(export), set(pending["unit_id"])) == (200, set(unit_ids[:50]))
    assert pending.select("times_shown", "converted", "unit_converted").sum().row(0) == (
        100,
        10,
        10,
    )
    report = leafwise.analyze(experiment, export, final=False).model_dump(mode="json")
    live_report = api.get_report()
    for field in ("offers", "effects"):
        assert report[field] == [pytest.approx(row) for row in live_report[field]]
    assert report["profit"] == pytest.approx(live_report["profit"])


def test_unshown_units_cost_nothing_in_ledger_reader_and_simulator(api):
    experiment = create_experiment(api, covariates=[], budget={"total": 1000})
    rng, unit_ids = np.random.default_rng(0), np.array(make_unit_ids(1000))
    offers = np.array(api.decide_offers(unit_ids.tolist(), defer=True, request_id="bid"))
    was_shown = rng.random(1000) < 0.4
    converted = was_shown & (rng.random(1000) < 0.3)
    api.send_impressions(unit_ids[was_shown].tolist(), id="bid")
    api.send_conversions(unit_ids[converted].tolist())
    api.advance_past_window()
    spend = np.where(offers == "a", 0.125, 0.25) @ was_shown
    profit = np.where(offers == "a", 2, 3) @ converted - spend
    live_report = api.get_report()
    assert (live_report["spend"], live_report["profit"]) == (spend, profit)

    log = pl.DataFrame({"offer": offers, "was_shown": was_shown, "converted": converted})
    log = log.with_columns(probability=0.5, randomized=True)
    assert_reports_match(
        leafwise.analyze(experiment, log, final=False).model_dump(mode="json"), live_report
    )
    file = FileAggregate.from_frame(experiment, log)
    assert compute_remaining_budget(experiment, [file], None) == 1000 - spend
    copy_api = api.for_experiment("copy")
    import_files(api.http, create_experiment(copy_api, covariates=[]), [file], randomized=False)
    assert_reports_match(copy_api.get_report(), live_report)
    live_value = api.request_json("POST", "/evaluate", json={"cases": [{"offer": "b"}]})["ips"]
    assert leafwise.evaluate(experiment, log, "b").ips.model_dump() == pytest.approx(live_value)

    sample = ReplaySample.from_observations(experiment, history_from_frame(experiment, log), rng)
    totals, costs = ProfitTotals(experiment), sample.get_observed_costs(np.arange(1000))
    totals.add_outcomes(sample.observations.offer[sample.row_indices], sample.converted, costs)
    assert (totals.spend, totals.compute_profit()) == (spend, profit)


@pytest.mark.parametrize("assignment_ttl", ["30d", "0s"])
def test_fit_and_replay_charge_only_shown_units(assignment_ttl):
    spec = {"name": "ad", "goal": "click", "offers": ["ad"], "cost": 0.25}
    spec |= {"batches": {"size": 300, "count": 2}, "assignment_ttl": assignment_ttl}
    experiment = leafwise.Experiment.from_dict(spec)
    # The offer earns 0.5 per impression, but only 0.1 per unit.
    rows = np.arange(600)
    log = pl.DataFrame({"offer": "ad", "was_shown": rows % 5 == 0, "converted": rows % 10 == 0})
    policy, _ = fit_next_policy(experiment, [FileAggregate.from_frame(experiment, log)])
    assert policy.probabilities(log[:1])[0, 0] > 0.99
    result = run_replay(experiment, history_from_frame(experiment, log), seed=0)
    assert result.uniform_profit_per_unit == pytest.approx(0.05)
    assert result.batches[1].no_offer < 30
    assert result.profit_per_unit == pytest.approx(0.05, abs=0.01)


def test_import_rejects_open_windows(api):
    experiment = create_experiment(api, covariates=[])
    log = pl.DataFrame({"offer": "a", "decided_at": ["2026-03-01 10:00"], "converted_at": None})
    file = FileAggregate.from_frame(experiment, log, as_of="2026-03-01 10:01")
    with pytest.raises(leafwise.BadInput, match="still open"):
        import_files(api.http, experiment, [file], randomized=False)
