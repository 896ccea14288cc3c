"""The ledger, the report and the export against a plain reference, on random histories."""

from collections import Counter, defaultdict
from contextlib import closing, contextmanager
from io import BytesIO
from math import inf
from typing import NamedTuple

import numpy as np
import polars as pl
import pytest

import leafwise
from leafwise.data.window_fractions import round_window_fractions
from leafwise_services.backends.sqlite import SqliteLog
from leafwise_services.ledger import Ledger
from support.api_client import run_embedded_services
from support.histories import (
    EXPERIMENTS,
    START_TIME,
    WINDOW,
    HistoryGenerator,
    pack_records,
    split_deliveries,
)
from support.reference_counts import (
    count_history,
    group_by_unit,
    list_decisions,
    list_forwarded_refunds,
    list_no_offer_decisions,
    list_siblings,
    resolve_units,
    to_decimal,
)

MIDDLE_TIME = START_TIME + 6 * WINDOW + 0.5  # many trials are mature, and many are pending
END_TIME = START_TIME + 100 * WINDOW  # every trial is mature
KEY_COLUMNS = ["offer", "batch", "randomized", "is_repeat", "shown"]
MEASURE_COLUMNS = ["converted", "impressions", "spend", "value", "has_amount"]

each_experiment = pytest.mark.parametrize("experiment", EXPERIMENTS, ids=lambda e: e.name)


@contextmanager
def open_ledger(directory):
    with (
        closing(SqliteLog(directory / "log")) as log,
        closing(Ledger(directory / "db", log)) as ledger,
    ):
        yield log, ledger


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """A history's records, and a snapshot of a ledger that got them shuffled and duplicated."""
    records = HistoryGenerator(seed=0).add_people(800).records
    with open_ledger(tmp_path_factory.mktemp("ledger")) as (log, ledger):
        for chunk in split_deliveries(records, seed=0):
            log.append(pack_records(chunk))
            ledger.consume_log()
        with ledger.open_snapshot() as snapshot, pytest.MonkeyPatch.context() as monkeypatch:
            # This history then takes several buckets, and the smaller ones below take one.
            monkeypatch.setattr("leafwise_services.ledger.trial_tables.BUCKET_ROW_COUNT", 2500)
            yield records, snapshot


def list_reference_rows(records, experiment, as_of, goal=None):
    """Return the reference's mature trials and observations, as dicts."""
    roles = zip(("trial", "observation"), count_history(records, experiment, goal), strict=True)
    return [
        vars(row) | {"role": role, "shown": row.impressions > 0}
        for role, rows in roles
        for row in rows
        if row.matures_at <= as_of
    ]


def split_roles(frame):
    """Return a dict for each role of each row, since a row can have both roles."""
    return [
        row | {"role": role}
        for row in frame.to_dicts()
        for role in ("trial", "observation")
        if row[f"is_{role}"]
    ]


def list_mature_rows(frame):
    has_amount = (pl.col("converted") > 0) & pl.col("value").is_not_null()
    return split_roles(frame.with_columns(has_amount=has_amount))


def index_by_unit(rows, units):
    """Return each unit's rows as sorted tuples. `units` maps linked ids to their unit."""
    rows_by_unit = defaultdict(list)
    for row in rows:
        measures = [round(float(row[name] or 0), 6) + 0.0 for name in MEASURE_COLUMNS]
        unit_id = units.get(row["unit_id"], row["unit_id"])
        rows_by_unit[unit_id].append((row["role"], *map(row.get, KEY_COLUMNS), *measures))
    return {unit_id: sorted(unit_rows, key=str) for unit_id, unit_rows in rows_by_unit.items()}


def sum_by_key(rows):
    """Sum the number of rows and each measure, by role and `KEY_COLUMNS`."""
    sums = Counter()
    for row in rows:
        for name in ("units", *MEASURE_COLUMNS):
            sums[row["role"], *map(row.get, KEY_COLUMNS), name] += float(row.get(name, 1))
    return dict(sums)


@each_experiment
@pytest.mark.parametrize(
    ("as_of", "goal"), [(END_TIME, "order"), (MIDDLE_TIME, "signup")], ids=["end", "middle"]
)
def test_mature_rows_equal_reference(history, experiment, as_of, goal):
    records, snapshot = history
    units = resolve_units(records, experiment.name)
    actual = list_mature_rows(snapshot.query_mature_units(experiment, as_of, goal))
    expected = list_reference_rows(records, experiment, as_of, goal)
    assert index_by_unit(actual, units) == index_by_unit(expected, units)


@each_experiment
def test_counts_and_totals_equal_reference(history, experiment):
    records, snapshot = history
    aggregates = snapshot.query_trials(experiment, MIDDLE_TIME)
    counts = aggregates.to_counts()
    names = [*KEY_COLUMNS, "is_trial", "is_observation", "units", "impressions", "spend", "value"]
    frame = pl.DataFrame({name: getattr(counts, name) for name in names}).with_columns(
        offer=pl.Series(
            [[*experiment.offer_names, None][index] for index in counts.offer], dtype=pl.String
        ),
        has_amount=counts.valued_conversions,
        converted=counts.conversions,
    )
    expected = list_reference_rows(records, experiment, MIDDLE_TIME)
    assert sum_by_key(split_roles(frame)) == pytest.approx(sum_by_key(expected), abs=1e-6)

    trials = [trial for trial in count_history(records, experiment)[0] if trial.offer]
    totals = snapshot.compute_totals(aggregates, MIDDLE_TIME)
    assert (totals.unit_count, totals.trial_count, totals.pending_count) == (
        len({trial.unit_id for trial in trials if not trial.is_repeat}),
        len(trials),
        len({trial.unit_id for trial in trials if trial.matures_at > MIDDLE_TIME}),
    )


@each_experiment
def test_training_ages_and_delays_equal_reference(history, experiment):
    records, snapshot = history
    counts = snapshot.query_training_trials(experiment, MIDDLE_TIME).to_counts()
    actual, expected = Counter(), Counter()
    rows = zip(counts.offer, counts.age, np.nan_to_num(counts.delay), counts.units, strict=True)
    for offer, age, delay, unit_count in rows:
        actual[[*experiment.offer_names, None][offer], age, delay] += unit_count
    for trial in count_history(records, experiment)[0]:
        if trial.started_at <= MIDDLE_TIME:
            end_times = np.minimum([MIDDLE_TIME, trial.converted_at], MIDDLE_TIME)
            age, delay = round_window_fractions((end_times - trial.started_at) / WINDOW)
            is_mature = trial.matures_at <= MIDDLE_TIME
            expected[trial.offer, 1.0 if is_mature else age, delay * trial.converted] += 1
    assert actual == expected


class RawSums(NamedTuple):
    spend: float  # on units that have a decision
    assigned_spend: float  # on decisions from each unit's first assignment on
    unmatched_spend: float  # reported for units that have no decision; only the budget counts it
    revenue: float  # net of refunds


def sum_raw_events(records, experiment):
    """Return an accountant's sums, which use no period and no trial."""
    spend = assigned_spend = unmatched_spend = revenue = 0
    orders_by_unit, refunds_by_unit, times_by_unit = {}, {}, {}
    records_by_unit = group_by_unit(records, experiment.name)
    for unit, unit_records in records_by_unit.items():
        decisions, costs, exposure_times, orders = {}, {}, {}, {}
        events = sorted(unit_records, key=lambda record: record["time"])
        for event in events:
            if event.get("assignment", {}).get("offer"):
                decisions.setdefault(event["id"], event)
        sticky_decisions = list_decisions(unit_records)
        assigned_at = min(
            (d["time"] for d in sticky_decisions if d["type"] != "override"), default=inf
        )
        fallback_ids = {event["id"] for event in events if event["type"] == "fallback"}
        for event in events:
            id_, time = event.get("id"), event["time"]
            if event["type"] == "conversion" and event["goal"] == experiment.goal:
                orders.setdefault(id_, event)
            if event["type"] == "impression" or (event.get("shown") and id_ not in fallback_ids):
                earlier = [d for d in decisions.values() if d["time"] <= time]
                candidates = [decisions.get(id_), *reversed(earlier), *decisions.values()]
                if decision := next(filter(None, candidates), None):
                    if id_ not in costs or "paid" in event:
                        costs[id_] = to_decimal(event.get("paid", decision["cost"]))
                    if decision["time"] >= assigned_at:
                        exposure_times.setdefault(id_, max(time, decision["time"]))
        if not decisions:
            reported_costs = {event["id"]: event["paid"] for event in events if "paid" in event}
            unmatched_spend += sum(map(to_decimal, reported_costs.values()))
        spend += sum(costs.values())
        assigned_spend += sum(costs[id_] for id_ in exposure_times)

        orders_by_unit[unit] = orders
        refunds_by_unit[unit] = {e["id"]: e for e in events if e["type"] == "refund"}
        times = [d["time"] for d in sticky_decisions if d["time"] >= assigned_at]
        no_offers = list_no_offer_decisions(unit_records, WINDOW, experiment.assignment_ttl_seconds)
        times += [decision["time"] for decision, _ in no_offers]
        times_by_unit[unit] = times + list(exposure_times.values())

    siblings = list_siblings(records, experiment.name)
    for unit, orders in orders_by_unit.items():
        sibling_records = [r for sibling in siblings[unit] for r in records_by_unit[sibling]]
        forwarded = {refund["id"]: refund for refund in list_forwarded_refunds(sibling_records)}
        refunds = (forwarded | refunds_by_unit[unit]).values()
        for order in orders.values():
            times = times_by_unit[unit].copy()
            for sibling, since in siblings[unit].items():
                if since <= order["time"] and order["id"] not in orders_by_unit[sibling]:
                    times += times_by_unit[sibling]
            if any(-60 <= order["time"] - time <= WINDOW for time in times):
                refunded = sum(
                    to_decimal(refund.get("value", order.get("value")))
                    for refund in refunds
                    if refund["conversion_id"] in (order["id"], order.get("order_id"))
                )
                revenue += max(to_decimal(order.get("value")) - refunded, 0)
    return RawSums(*map(float, (spend, assigned_spend, unmatched_spend, revenue)))


@each_experiment
def test_spend_and_revenue_are_conserved(history, experiment):
    records, snapshot = history
    sums = sum_raw_events(records, experiment)
    aggregates = snapshot.query_trials(experiment, END_TIME)
    trials = aggregates.to_counts().select_trials()
    assert 0 < sums.assigned_spend < sums.spend
    assert trials.spend.sum() == pytest.approx(sums.assigned_spend, abs=1e-6)
    assert trials.value.sum() == pytest.approx(sums.revenue, abs=1e-6)
    assert snapshot.compute_totals(aggregates, END_TIME).spend == pytest.approx(
        sums.spend, abs=1e-6
    )
    budget_spend, _ = snapshot.sum_spend(experiment, START_TIME)
    assert budget_spend == pytest.approx(sums.spend + sums.unmatched_spend, abs=1e-6)


def test_later_events_leave_mature_rows_unchanged(tmp_path):
    records = HistoryGenerator(seed=1).add_people(200).records
    earlier = [record for record in records if record["time"] <= MIDDLE_TIME]
    # Aliases and refunds are allowed to change mature trials.
    later = [r for r in records if r["time"] > MIDDLE_TIME and r["type"] not in ("alias", "refund")]
    rows = []
    with open_ledger(tmp_path) as (log, ledger):
        for chunk in (earlier, later):
            log.append(pack_records(chunk))
            ledger.consume_log()
            with ledger.open_snapshot() as snapshot:
                rows.append([snapshot.query_mature_units(e, MIDDLE_TIME) for e in EXPERIMENTS])
    assert len(later) > 500
    for before, after in zip(*rows, strict=True):
        assert len(before) > 200
        assert index_by_unit(list_mature_rows(before), {}) == index_by_unit(
            list_mature_rows(after), {}
        )


@pytest.fixture(scope="module")
def served_history(tmp_path_factory):
    """A history of one batch, and embedded services whose log holds it."""
    directory = tmp_path_factory.mktemp("data")
    records = HistoryGenerator(seed=2, batch_seconds=inf).add_people(150).records
    with run_embedded_services(directory) as api:
        for experiment in EXPERIMENTS:
            api.for_experiment(experiment.name).request_json(
                "PUT", json=experiment.model_dump(mode="json", exclude_unset=True)
            )
    with closing(SqliteLog(directory / "log.sqlite")) as log:
        for chunk in split_deliveries(records, seed=2):
            log.append(pack_records(chunk))
    api.clock.advance(END_TIME - api.clock())
    with run_embedded_services(directory, api.clock) as api:
        yield records, api


@each_experiment
def test_report_profit_equals_accountants_sum(served_history, experiment):
    records, api = served_history
    sums = sum_raw_events(records, experiment)
    values = dict(zip(experiment.offer_names, experiment.conversion_values, strict=True))
    trials, _ = count_history(records, experiment)
    no_offer_revenue = float(sum(trial.value for trial in trials if trial.offer is None))
    earnings = sum(values[trial.offer] for trial in trials if trial.offer and trial.converted)
    report = api.for_experiment(experiment.name).get_report()
    assert report["profit"] == pytest.approx(earnings - sums.assigned_spend, abs=1e-6)
    assert sum(batch["profit"] for batch in report["batches"]) == pytest.approx(report["profit"])
    assert sum(offer["value"] for offer in report["offers"]) == pytest.approx(
        sums.revenue - no_offer_revenue, abs=1e-6
    )
    assert report["spend"] == pytest.approx(sums.spend, abs=1e-6)


@pytest.mark.parametrize(
    ("experiment", "file_format"),
    list(zip(EXPERIMENTS, ["csv", "parquet", "csv"], strict=True)),
    ids=[experiment.name for experiment in EXPERIMENTS],
)
def test_file_reader_agrees_with_ledger_on_export(served_history, experiment, file_format):
    api = served_history[1].for_experiment(experiment.name)
    export = BytesIO(api.send_request("GET", f"/export?format={file_format}").content)
    frame = pl.read_csv(export) if file_format == "csv" else pl.read_parquet(export)
    actual = leafwise.analyze(experiment, frame, final=False).model_dump(mode="json")
    expected = api.get_report()
    for field in ("profit", "units", "trials", "randomized_units"):
        assert actual[field] == pytest.approx(expected[field], abs=1e-6), field
    for field in ("offers", "effects", "profit_effects", "revenue_effects"):
        assert actual[field] == [pytest.approx(row, abs=1e-6) for row in expected[field]], field
    for field in ("offers", "effects"):
        expected_rows = [pytest.approx(row, abs=1e-6) for row in expected["secondary"][0][field]]
        assert actual["secondary"][0][field] == expected_rows, field


def test_each_generated_case_affects_reference():
    generator = HistoryGenerator(seed=0).add_people(80)
    records, experiment = generator.records, EXPERIMENTS[0]

    def count_without(excluded_case):
        pairs = zip(generator.cases, records, strict=True)
        kept_records = [record for case, record in pairs if case != excluded_case]
        return index_by_unit(list_reference_rows(kept_records, experiment, END_TIME), {})

    all_rows = count_without(None)
    has_effect = {case: count_without(case) != all_rows for case in set(generator.cases)}
    assert {case for case in has_effect if has_effect[case]} >= {
        *("assignment", "repeat", "renewal", "unmarked renewal", "conflict", "exclusion", "pause"),
        *("platform assignment", "fallback", "reported cost", "further impression"),
        *("confirmation", "early confirmation", "late confirmation"),
        *("conversion", "early conversion", "late conversion", "boundary conversion"),
        *("full refund", "partial refund", "refunds that add up", "excessive refund"),
        *("trusted alias", "public alias", "no offer", "repeated no offer", "randomized no offer"),
    }
    assert {"retry", "resent conversion", "other goal"} <= set(has_effect)


def test_generated_aliases_include_chains_cap_and_refusals(history):
    records, _ = history
    units, unrestricted_units = resolve_units(records, "expiring"), resolve_units(records, None)
    assert set(Counter(unrestricted_units.values()).values()) >= {2, 3, 4, 5, 100}
    assert unrestricted_units["kiosk"] == unrestricted_units["guest-98"]
    assert unrestricted_units["kiosk"] != unrestricted_units["guest-99"]
    refused_ids = [id_ for id_, unit in unrestricted_units.items() if units.get(id_, id_) != unit]
    assert len(refused_ids) > 10
