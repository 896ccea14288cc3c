"""Report scheduling: caching, executors and the isolation of failures."""

import html
import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Event

import pytest

from leafwise_services.analysis import report_cache, reporter
from leafwise_services.analysis.dashboard.view_model import ReportViewModel
from leafwise_services.backends.sqlite import SqliteLog
from leafwise_services.contracts.ports import TopicRecord
from support.api_client import HOUR_SECONDS, make_unit_ids, run_embedded_services
from support.event_log import read_accepted_policy_records
from support.polling import wait_until
from support.processes import run_cli

LARGE_ROW_COUNT = 200


class ReportSpy:
    """Records each computation of a report's statistics, and can block or fail it."""

    def __init__(self, build_report):
        self.started, self.blocked, self.failing, self.released = [], set(), set(), Event()
        self._build_report = build_report

    def __call__(self, dataset, *arguments, **options):
        name = dataset.experiment.name
        self.started.append(name)
        if name in self.blocked:
            assert self.released.wait(60)
        if name in self.failing:
            raise ZeroDivisionError("injected")
        return self._build_report(dataset, *arguments, **options)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(12) as pool:
        yield pool


@pytest.fixture
def spy(api, pool, monkeypatch):
    spy = ReportSpy(reporter.build_report)
    monkeypatch.setattr(reporter, "build_report", spy)
    monkeypatch.setattr(reporter, "LARGE_ROW_COUNT", LARGE_ROW_COUNT)
    yield spy
    spy.released.set()


def create_experiment(api, name, unit_count=1):
    experiment = api.for_experiment(name)
    experiment.apply_spec()
    experiment.decide_many(make_unit_ids(unit_count, name))
    return experiment


def get_page_text(api, path):
    response = api.http.get(path)
    assert response.status_code == 200
    main = re.search(r"<main>(.*)</main>", response.text, re.DOTALL)[1]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", main)).split())


def test_small_report_does_not_wait_for_other_executors(api, spy, pool):
    large = [create_experiment(api, f"large{index}", LARGE_ROW_COUNT) for index in range(3)]
    create_experiment(api, "background")
    small = create_experiment(api, "small")
    spy.blocked = {"background", *(experiment.name for experiment in large)}
    get_page_text(api, "/")
    wait_until(lambda: spy.started == ["background"])
    requests = [pool.submit(experiment.get_report) for experiment in large]
    wait_until(lambda: len(spy.started) > 1)

    assert small.get_report()["units"] == 1
    assert "Batch 0: 200 trials" in get_page_text(api, "/")
    assert [name.rstrip("012") for name in spy.started] == ["background", "large", "small"]
    assert not any(request.done() for request in requests)
    spy.released.set()
    assert [request.result()["units"] for request in requests] == [LARGE_ROW_COUNT] * 3


def test_concurrent_requests_share_one_refresh(api, spy, pool):
    experiment = create_experiment(api, "trial")
    spy.blocked = {"trial"}
    first = pool.submit(experiment.get_report)
    wait_until(lambda: spy.started)
    experiment.decide("later")
    requests = [pool.submit(experiment.get_report) for _ in range(8)]
    wait_until(lambda: all(request.running() for request in requests))
    spy.released.set()
    assert first.result()["units"] == 1
    assert [request.result()["units"] for request in requests] == [2] * 8
    assert spy.started == ["trial"] * 2


def test_other_experiments_events_update_only_event_counts(api, spy):
    experiment, other = create_experiment(api, "trial", 5), create_experiment(api, "other", 5)
    api.advance_past_window()
    before = experiment.get_report()
    other.decide("new")
    api.send_conversions(["new", "unknown0", "unknown1"])
    api.clock.advance(HOUR_SECONDS)
    after = experiment.get_report()
    assert spy.started == ["trial"]
    assert (after["events"]["accepted"], after["events"]["unmatched"]) == (0, 2)
    assert (after["as_of"], "lost_events" in after["summary"][-1]) == (api.clock(), True)

    api.send_conversions(["trial0"], time=before["as_of"] - HOUR_SECONDS)
    assert sum(offer["conversions"] for offer in experiment.get_report()["offers"]) == 1
    assert spy.started == ["trial"] * 2


def test_updated_report_equals_recomputed_report(tmp_path):
    with run_embedded_services(tmp_path) as api:
        api.apply_spec()
        api.run_batch_with_winner("b", unit_count=90)
        api.get_report()
        api.send_conversions(make_unit_ids(50, "unknown"))
        api.clock.advance(HOUR_SECONDS)
        updated = api.get_report()
    with run_embedded_services(tmp_path, api.clock) as restarted:
        assert restarted.get_report() == updated


def test_report_is_recomputed_after_clock_steps_back(api):
    experiment = create_experiment(api, "trial", 5)
    api.clock.advance(24 * HOUR_SECONDS)
    assert experiment.get_report()["pending"] == 0
    api.clock.advance(-24 * HOUR_SECONDS)
    report = experiment.get_report()
    assert (report["pending"], report["as_of"]) == (5, api.clock())


def test_expired_report_is_refreshed_before_response(api, monkeypatch):
    experiment = create_experiment(api, "trial")
    experiment.get_report()
    experiment.decide("later")
    monkeypatch.setattr(report_cache, "_SMALL_MAX_AGE_SECONDS", 0)
    report = experiment.request_json("GET", "/report")
    assert (report["units"], report["up_to_date"]) == (2, True)


def test_index_page_limits_background_reports(api, spy):
    limit = report_cache.MAX_BACKGROUND_REPORTS
    experiments = [create_experiment(api, f"e{index}", index + 1) for index in range(limit + 2)]
    create_experiment(api, "large", LARGE_ROW_COUNT).get_status()
    text = get_page_text(api, "/")
    for index, experiment in enumerate(experiments):
        assert f"{experiment.name} running Progress Batch 0: {index + 1} trials" in text
    wait_until(lambda: len(spy.started) >= limit)
    experiments[-1].get_report()
    assert spy.started == [
        experiment.name for experiment in (*experiments[:limit], experiments[-1])
    ]

    wait_until(lambda: "Being prepared" not in get_page_text(api, "/"))
    assert sorted(spy.started) == [experiment.name for experiment in experiments]
    assert get_page_text(api, "/").endswith("Open this large experiment to compute them")


def test_index_page_progress_matches_status(api, tmp_path):
    repeated, imported = create_experiment(api, "repeated", 7), create_experiment(api, "imported")
    api.for_experiment("empty").apply_spec()
    repeated.close_batch()
    for _ in range(2):
        repeated.decide_many([*make_unit_ids(7, "repeated"), *make_unit_ids(3, "mature")])
    api.advance_past_window()
    repeated.decide_many(make_unit_ids(2, "pending"))
    (path := tmp_path / "rows.csv").write_text("offer,age,impressions,conversions\na,old,40,2\n")
    assert run_cli("import", imported.name, path, url=api.url).returncode == 0
    statuses = api.http.get("/v1/experiments").json()
    text = get_page_text(api, "/")
    assert sorted(status["progress"]["units"] for status in statuses) == [0, 12, 41]  # 7 repeats
    for status in statuses:
        row = "{name} running Progress Batch {batch}: {units} trials, {mature} of"
        assert row.format_map(status | status["progress"]) in text


def assert_failure_is_isolated(api, cause):
    """Assert that the experiment `broken` reports `cause`, and `healthy` is unaffected."""
    assert cause in get_page_text(api, "/experiments/broken")
    assert api.for_experiment("healthy").get_report()["units"] == 1
    assert "What we have learned" in get_page_text(api, "/experiments/healthy")
    broken_row, healthy_row = get_page_text(api, "/").split("healthy running")
    assert (cause in broken_row, "All checks pass" in healthy_row) == (True, True)
    assert api.http.get("/readyz").status_code == 200


def test_report_failure_is_isolated_and_recovers(api, spy):
    broken = create_experiment(api, "broken")
    create_experiment(api, "healthy")
    spy.failing = {"broken"}
    response, cause = broken.send_request("GET", "/report"), "failed: ZeroDivisionError: injected"
    assert (response.status_code, cause in response.json()["detail"]) == (500, True)
    assert_failure_is_isolated(api, cause)
    spy.failing = set()
    wait_until(lambda: cause not in get_page_text(api, "/"))
    assert broken.get_report()["units"] == 1


def test_rendering_failure_is_isolated(api, monkeypatch):
    create_experiment(api, "broken")
    create_experiment(api, "healthy")

    def create_view_model(report, policy):
        if report.experiment == "broken":
            raise ZeroDivisionError("injected")
        return ReportViewModel(report, policy)

    monkeypatch.setattr(
        "leafwise_services.analysis.dashboard.routes.ReportViewModel", create_view_model
    )
    assert_failure_is_isolated(api, "rendering 'broken' failed: ZeroDivisionError")


def test_unreadable_policy_is_isolated(tmp_path):
    with run_embedded_services(tmp_path) as api:
        create_experiment(api, "broken")
        create_experiment(api, "healthy")
    with closing(SqliteLog(tmp_path / "log.sqlite")) as log:
        [record] = read_accepted_policy_records(log, "broken")
        record["sequence"] += 1
        record["policy"]["spec"]["gamma"] = 7
        log.append([TopicRecord("policies", json.dumps(record).encode())])
    with run_embedded_services(tmp_path) as api:
        response = api.for_experiment("broken").send_request("GET", "/report")
        assert (response.status_code, "cannot be loaded" in response.text) == (503, True)
        assert_failure_is_isolated(api, "the policy of 'broken' with sequence=1 cannot be loaded")
