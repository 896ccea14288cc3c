"""Measure the cost of confirmations, repeat visits and logins, in embedded mode on both cores."""

import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

import servers
from cases import CASES, measure_seconds
from leafwise_services.backends.sqlite import SqliteLog
from leafwise_services.contracts.ports import TopicRecord

CASE, UNIT_COUNT = CASES[0], 400_000
VISIT_INTERVAL_SECONDS = 2_000  # the window is an hour
COLUMNS = "Traffic | Status, s | Closing the batch, s | A report, s | Peak memory, MB"


@dataclass(frozen=True)
class Workload:
    name: str
    visit_count: int = 1
    is_deferred: bool = False
    login_share: float = 0.0  # these units get an alias, and use it after their first decision


WORKLOADS = [
    Workload("One visit"),
    Workload("One visit, deferred and confirmed", is_deferred=True),
    Workload("Five visits, in three trials", visit_count=5),
    Workload("The same, and 30% log in", visit_count=5, login_share=0.3),
]


def write_events(directory, workload):
    """Append the events of `workload` to the log in `directory`. Every trial is mature."""
    index = pl.int_range(UNIT_COUNT)
    first_id = index.hash().cast(str)
    has_login = index < workload.login_share * UNIT_COUNT
    units = CASE.sample_history(UNIT_COUNT).with_columns(
        first_id=first_id,
        later_id=pl.when(has_login).then("user-" + first_id).otherwise(first_id),
        time=time.time() - 86_400 + index / UNIT_COUNT * 1000,
    )
    assignment = pl.struct(
        *("offer", "randomized", "time"),
        v=pl.lit(1),
        probability=pl.lit(1 / CASE.offer_count),
        batch=pl.lit(0),
        context=pl.struct(CASE.covariate_names),
    )
    with closing(SqliteLog(directory / "log.sqlite")) as log:

        def append_events(topic, event_type, rows, id_column, delay, **fields):
            events = rows.select(
                v=1,
                type=pl.lit(event_type),
                unit_id=id_column,
                time=pl.col("time") + delay,
                **fields,
            )
            chunks = events.iter_slices(1_000)
            log.append([TopicRecord(topic, chunk.write_ndjson().encode()) for chunk in chunks])

        for visit in range(workload.visit_count):
            id_column, delay = "later_id" if visit else "first_id", visit * VISIT_INTERVAL_SECONDS
            request = {"experiment": pl.lit("x"), "id": pl.col("first_id") + f"-{visit}"}
            decision = {"shown": not workload.is_deferred, "cost": 0.0, "assignment": assignment}
            append_events("impressions", "answer", units, id_column, delay, **request, **decision)
            if workload.is_deferred:
                append_events("impressions", "impression", units, id_column, delay + 1, **request)
        link = {"previous_id": "first_id", "trusted": True}
        append_events("conversions", "alias", units.filter(has_login), "later_id", 2, **link)
        order = {"goal": pl.lit("click"), "id": "first_id"}
        append_events(
            "conversions", "conversion", units.filter("converted"), "later_id", 5, **order
        )


def measure_workload(workload):
    with (
        TemporaryDirectory() as directory,
        servers.run_embedded_server(Path(directory), None) as server,
    ):
        server.request_json("PUT", json=CASE.build_spec())
        write_events(Path(directory), workload)
        server.wait_for_ledger()
        requests = [("GET", ""), ("POST", "/close-batch"), ("GET", "/report?fresh=true")]
        durations = [measure_seconds(lambda r=r: server.request_json(*r), 1) for r in requests]
        assert server.request_json("GET", "/report")["units"] == UNIT_COUNT
        peak_megabytes = server.get_memory_megabytes("VmHWM")
    cells = [workload.name, *(f"{seconds:.2f}" for seconds in durations), f"{peak_megabytes:,.0f}"]
    print(f"| {' | '.join(cells)} |", flush=True)


def run_benchmarks():
    print(f"\n| {COLUMNS} |\n|{' --- |' * (COLUMNS.count('|') + 1)}")
    for workload in WORKLOADS:
        measure_workload(workload)
