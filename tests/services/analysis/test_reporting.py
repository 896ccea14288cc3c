"""The analysis service's reports, checks and exports."""

import json
from threading import Event

import numpy as np
import polars as pl
import pytest

from leafwise import Experiment
from leafwise.simulation.builtin_markets import create_dog_portraits_market
from leafwise_services.analysis import reporter
from leafwise_services.campaigns.demo import run_demo
from leafwise_services.campaigns.driver import run_embedded_campaign
from support.api_client import DEFAULT_SPEC, HOUR_SECONDS, make_unit_ids
from support.paths import ROOT
from support.polling import wait_until
from support.processes import run_cli


def list_failed_checks(report):
    return [check["name"] for check in report["checks"] if not check["ok"]]


def test_experiment_1_final_report_recovers_true_effects():
    market = create_dog_portraits_market()
    with run_embedded_campaign(
        Experiment.load(ROOT / "examples/experiment-1.yaml"), seed=1
    ) as campaign:
        demo = run_demo(campaign, market, seed=1)
    report, (giftcard, donation, plain) = demo.report, market.shares @ market.rates
    assert (report.final, report.units, list_failed_checks(report.model_dump())) == (
        True,
        400_000,
        [],
    )
    assert [(effect.offer, effect.baseline) for effect in report.effects] == [
        ("giftcard", "plain"),
        ("donation", "plain"),
    ]
    for effect, true_difference in zip(
        report.effects, (giftcard - plain, donation - plain), strict=True
    ):
        assert effect.difference == pytest.approx(true_difference, abs=effect.high - effect.low)
    assert report.effects[0].significant
    scientist = report.benchmarks.scientist
    assert scientist.significant
    assert scientist.delta == pytest.approx(
        (demo.money - demo.ab_test_money) / 400_000, abs=4 * scientist.se
    )


def test_get_report_has_no_side_effects(api):
    api.apply_spec()
    api.run_batch_with_winner("b")
    body = {"requests": [{"unit_id": unit} for unit in make_unit_ids(99, "new")]}
    before = api.request_json("POST", "/preview", json=body)
    assert api.get_report() == api.get_report()
    assert api.request_json("POST", "/preview", json=body) == before


def test_outdated_report_is_served_during_refresh(api, monkeypatch):
    api.apply_spec()
    first, release, build_report = api.get_report(), Event(), reporter.build_report
    monkeypatch.setattr(
        reporter,
        "build_report",
        lambda *args, **kwargs: release.wait(30) and build_report(*args, **kwargs),
    )
    api.clock.advance(5)
    api.decide("u")
    assert api.request_json("GET", "/report") == first | {"up_to_date": False}
    release.set()
    wait_until(lambda: api.request_json("GET", "/report")["units"] == 1)
    newer = wait_until(
        lambda: (report := api.request_json("GET", "/report"))["up_to_date"] and report
    )
    assert newer["as_of"] == first["as_of"] + 5


def test_stop_rule_finishes_without_final_test(api):
    api.apply_spec(stop={"expected_loss": 0.001}, batches={"size": 10**6, "count": 9})
    api.decide_many(make_unit_ids(30, "few"))
    assert api.close_batch()["state"] == "running"
    api.run_batch_with_winner("c", unit_count=3000)
    report = api.get_report()
    assert (api.get_status()["state"], report["final"]) == ("finished", False)
    assert report["expected_loss"] < 0.001
    assert set(api.decide_offers(make_unit_ids(50, "new"))) == {"c"}


@pytest.mark.parametrize("first_plan", [1, 5])
def test_changing_batch_count_disables_final_test(api, first_plan):
    api.apply_spec(batches={"size": 10**6, "count": first_plan})
    api.decide("early")
    api.apply_spec(batches={"size": 10**6, "count": 1})
    api.run_batch_with_winner("a")
    assert (api.get_status()["state"], api.get_report()["final"]) == ("finished", first_plan == 1)


def test_secondary_goal_has_separate_effects(api):
    api.apply_spec(secondary_goals=["Purchase"])
    offers = dict(zip(make_unit_ids(300), api.decide_offers(make_unit_ids(300)), strict=True))
    buyers = [unit for unit in offers if offers[unit] == "b"]
    api.send_conversions(buyers, goal="purchase", value=7)
    api.advance_past_window()
    report = api.get_report()
    [outcome] = report["secondary"]
    assert [effect["difference"] for effect in outcome["effects"]] == [1, 0, -1]
    assert outcome["revenue_effects"][0]["difference"] == 7
    assert (report["effects"][0]["difference"], report["events"]["accepted"]) == (0, len(buyers))


def test_restricted_requests_do_not_affect_benchmarks(api):
    api.apply_spec()
    api.run_batch_with_winner("a")
    api.run_batch_with_winner("a", "more")
    before = api.get_report()
    api.decide_many(make_unit_ids(500, "picky"), exclude=["a"])
    api.advance_past_window()
    after = api.get_report()
    for baseline in ("scientist", "marketer"):
        assert after["benchmarks"][baseline] == before["benchmarks"][baseline]
    assert after["policy_value"]["ips"] == before["policy_value"]["ips"]


def test_checks_detect_unequal_show_rates_and_lost_events(api):
    api.apply_spec()
    offers = dict(
        zip(make_unit_ids(600), api.decide_offers(make_unit_ids(600), defer=True), strict=True)
    )
    api.advance_past_window()
    assert list_failed_checks(api.get_report()) == ["show_rates"]
    api.send_impressions([unit for unit in offers if offers[unit] != "a"])
    api.send_conversions(make_unit_ids(300, "stranger"))
    assert list_failed_checks(api.get_report()) == ["show_rates", "lost_events"]
    assert "show_rates, lost_events" in api.get_report()["summary"][-1]


def test_overdue_batch_fails_stale_policy_check(api, monkeypatch):
    monkeypatch.setattr("leafwise_services.modeling.experiment_manager.fit_model", lambda *_: 1 / 0)
    api.apply_spec(batches={"size": 10})
    api.decide_many(make_unit_ids(20))
    api.advance_past_window()
    assert list_failed_checks(api.get_report()) == []
    api.clock.advance(HOUR_SECONDS)
    assert list_failed_checks(api.get_report()) == ["stale_policy"]


@pytest.fixture
def finished_batches(api):
    """Two batches with no offers, revenue and a second goal, and text that looks like formulas."""
    spec = DEFAULT_SPEC | {
        "name": "trial",
        "offers": ["a", "-10%", "c"],
        "cost": 0.2,
        "outcome": "conversion",
        "secondary_goals": ["buy"],
    }
    api.apply_spec(**spec)
    rng = np.random.default_rng(0)
    for batch, age in np.ndindex(2, 2):
        units = make_unit_ids(1500, f"={batch}{age}-")
        offers = api.decide_offers(units, context={"age": ["young", "old"][age]})
        rates = [0.5 if (age, offer) == (1, "-10%") else 0.1 * bool(offer) for offer in offers]
        converted_units = np.array(units)[rng.random(len(units)) < rates].tolist()
        api.send_events(
            *(
                {"type": "conversion", "goal": "click", "unit_id": unit_id, "value": len(unit_id)}
                for unit_id in converted_units
            )
        )
        api.send_conversions(converted_units[::3], goal="buy")
        if age:
            api.close_batch()
    api.decide_many(make_unit_ids(400, "=picky"), exclude=["c"], context={"age": "old"})
    api.send_conversions(make_unit_ids(300, "=picky"))
    api.advance_past_window()
    api.decide("pending")
    return spec | {"columns": {"offer": "Campaign"}}


@pytest.mark.parametrize("file_format", ["csv", "parquet"])
def test_export_analysis_matches_live_report(api, finished_batches, tmp_path, file_format):
    output_path, spec = tmp_path / f"units.{file_format}", tmp_path / "spec.json"
    spec.write_text(json.dumps(finished_batches))
    assert run_cli("export", "trial", "--url", api.url, "--out", output_path).returncode == 0
    units = pl.read_csv(output_path) if file_format == "csv" else pl.read_parquet(output_path)
    assert len(units) == 6400
    assert units["unit_id"].str.starts_with("'=" if file_format == "csv" else "=").all()
    offline, live = (
        json.loads(run_cli("analyze", spec, output_path, "--json").stdout),
        api.get_report(),
    )
    assert live["no_offer"] == offline["no_offer"] > 0
    for field_name in ("effects", "profit_effects", "revenue_effects", "segment_effects"):
        assert offline[field_name] == [pytest.approx(effect) for effect in live[field_name]]
    assert offline["incremental_profit"] == pytest.approx(live["incremental_profit"])
    assert offline["secondary"][0]["effects"] == live["secondary"][0]["effects"]
    for baseline in ("scientist", "marketer"):
        offline_delta, live_delta = (
            report["benchmarks"][baseline]["delta"] for report in (offline, live)
        )
        assert offline_delta == pytest.approx(live_delta, rel=1e-4)

    rule = tmp_path / "rule.yaml"
    rule.write_text("- {when: {age: old}, offer: -10%}")
    offline = json.loads(run_cli("evaluate", spec, output_path, "--rule", rule, "--json").stdout)
    live = api.request_json("POST", "/evaluate", content=rule.read_text())
    assert offline["ips"] == pytest.approx(live["ips"])
    assert live["ips"]["low"] < 0.5 * (0.5 - 0.2) < live["ips"]["high"]


def test_failed_export_preserves_existing_file(api, tmp_path):
    output_path = tmp_path / "units.csv"
    output_path.write_text("old")
    result = run_cli("export", "absent", "--url", api.url, "--out", output_path)
    assert (result.returncode, output_path.read_text()) == (2, "old")
    api.apply_spec()
    assert api.send_request("GET", "/export").text.startswith("unit_id,batch,offer,probability")


def test_delays_follow_the_data_and_the_clock_before_any_refit(api):
    api.apply_spec(offers=["a"], window="1h")
    unit_ids = make_unit_ids(400)
    api.decide_many(unit_ids)
    for start in range(0, 40, 10):
        api.clock.advance(60)
        api.send_conversions(unit_ids[start : start + 10])
    api.clock.advance(60)
    [early] = api.get_report()["delays"]
    assert (early["observed_rate"], early["pending_trials"]) == (0.1, 400)
    api.clock.advance(3000)  # with no further conversion
    report = api.get_report()
    assert (report["batch"], report["pending"]) == (0, 400)
    assert report["delays"][0]["projected_rate"] == pytest.approx(0.1, rel=0.03)
    assert early["projected_rate"] > 0.11
