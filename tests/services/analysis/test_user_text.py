"""User-supplied text is never interpreted as a pattern, a template or an internal name."""

import csv
import io
import json

import pandas as pd
import polars as pl
import pytest
from typer import Typer
from typer.testing import CliRunner

import leafwise
from leafwise import BadInput, Experiment, LossTree
from leafwise.files import read_history
from leafwise_services.cli.commands import design, experiments, offline
from support.api_client import DEFAULT_SPEC, make_unit_ids, run_embedded_services

ROLES = ("factor", "number", "level", "offer", "goal", "secondary", "id_header", "experiment")
PLAIN_NAMES = tuple(f"plain_{role}" for role in ROLES)
SPECIAL_NAMES = {
    "regex": ("^o.*$", "^($", "^l.*$", "^a|b$", "^g$", "^c.*$", "^u.*$", "^e.*$"),
    "templates": ("{row} {}", "*", "{0}", "$\\x$", "%s'--", "$.a[0]", "{examples}", "a?b#%41*"),
    "internal": (
        *("_loop_vars", "decided_at", "null", "units"),
        *("context", "leafwise_decided_at", "segment", "policies"),
    ),
}
LONE_SURROGATE = "contains the lone surrogate \\ud83d"


def make_spec(names):
    factor, number, level, offer, goal, secondary, id_header, experiment = names
    return {
        "name": experiment,
        "goal": goal,
        "secondary_goals": [secondary],
        "offers": [offer, "other"],
        "covariates": [
            {"name": factor, "levels": [level, "b"]},
            {"name": number, "type": "number"},
        ],
        "columns": {"unit_id": id_header},
        "batches": {"size": 10**6},
        "window": "1h",
    }


def make_history(names):
    """Build a history in which offer 0 converts on level 0, and offer 1 on level 1."""
    factor, number, level, offer, _, secondary, id_header, _ = names
    rows = range(600)
    return {
        id_header: make_unit_ids(600),
        factor: [[level, "B", "unlisted"][index % 3] for index in rows],
        number: [None if index % 50 == 0 else index % 7 for index in rows],
        "offer": [[offer, "other"][index % 2] for index in rows],
        "converted": [int(index % 3 == index % 2 and index % 5 > 0) for index in rows],
        secondary: [int(index % 4 == 0) for index in rows],
        "randomized": [1] * 600,
    }


def extract_numbers(value):
    if isinstance(value, dict):
        return extract_numbers(list(value.values()))
    if isinstance(value, list):
        return [number for item in value for number in extract_numbers(item)]
    return [value] if isinstance(value, int | float) else []


def run_command(*arguments):
    """Run a command in this process, without the main callback, which sets signal handlers."""
    app = Typer()
    for group in (offline, experiments, design):
        app.add_typer(group.app)
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def run_services(names, directory):
    factor, number, level, offer, goal, secondary, _, experiment = names
    with run_embedded_services(directory) as api:
        api = api.for_experiment("".join(f"%{byte:02x}" for byte in experiment.encode()))
        api.apply_spec(**make_spec(names))
        for index, (value, winner) in enumerate([(level, offer), ("B", "other"), ("x", None)]):
            units = make_unit_ids(200, f"u{index}-")
            offers = api.decide_offers(units, context={factor: value, number: index % 2})
            winners = [
                unit for unit, assigned in zip(units, offers, strict=True) if assigned == winner
            ]
            api.send_conversions(winners, goal=goal)
            api.send_conversions(winners[::2], goal=secondary)
        api.close_batch()
        report = api.get_report()
        assert len(report["segments"]) > 1
        rule = [{"when": {factor: level}, "offer": offer}]
        results = [report, api.request_json("POST", "/evaluate", json={"cases": rule})]
        results.append(api.request_json("GET", "/plan?size=1000"))

        header, *rows = csv.reader(io.StringIO(api.send_request("GET", "/export").text))
        table = pl.read_parquet(api.send_request("GET", "/export?format=parquet").content)
        assert header == table.columns
        assert (header[5:7], header[10], len(rows)) == ([factor, number], secondary, 600)
        assert [row[5] or None for row in rows] == table.to_series(5).to_list()
        assert [row[5] for row in rows].count(level) == 200
        results.append([list(row) for row in table.rows()])
        assert 'class="leaf"' in api.http.get(f"/experiments/{api.name}").text
        assert api.http.get("/metrics").status_code == 200

        path = directory / "history[1].parquet"
        pl.DataFrame(make_history(names)).write_parquet(path)
        run_command("import", experiment, path, "--url", api.url)
        results.append(api.get_report()["offers"])
    return extract_numbers(results)


def run_file_commands(names, directory):
    factor, number, level, offer, *_ = names
    directory.mkdir()
    spec, rule, rates = (directory / name for name in ("spec*.json", "rule.json", "$\\x$.csv"))
    spec.write_text(json.dumps(make_spec(names)))
    rule.write_text(json.dumps([{"when": {factor: level}, "offer": offer}]))
    frame, results = pl.DataFrame(make_history(names)), []
    for suffix in ("csv", "ndjson", "parquet"):
        history, output_path = directory / f"a[1].{suffix}", directory / "out[1].csv"
        getattr(frame, f"write_{suffix}")(history)
        report = run_command("analyze", spec, history, "--html", directory / "report.html")
        assert any(f"as missing {factor!r}: " in note for note in report["notes"])
        options = ("--history", history, "--salt", "0", "--out", output_path)
        results += [report, run_command("assign", spec, history, *options)]
        results.append(
            [row[-4:] for row in map(list, pl.read_csv(output_path.read_bytes()).rows())]
        )
        drafted = run_command("init", history)["spec"]
        assert sorted(entry["name"] for entry in drafted["offers"]) == sorted([offer, "other"])
    results.append(run_command("evaluate", spec, history, "--rule", rule))
    results.append(run_command("replay", spec, history))

    sizes, export = directory / "sizes.parquet", directory / "export.csv"
    pl.DataFrame({factor: [level, "b"], "people": [5000, 7000]}).write_parquet(sizes)
    plan = run_command("plan", spec, history, "--size", 1000, "--population", sizes)
    ad_sets = {"ad_set_name": [row["ad_set_name"] for row in plan["rows"]]}
    spec.write_text(json.dumps(make_spec(names) | {"columns": {}}))
    pl.DataFrame(ad_sets | {"impressions": 100, "conversions": 5}).write_csv(export)
    results += [plan, run_command("analyze", spec, export)]

    audiences = {factor: [level, "b"], number: [1, 2], offer: [0.1, 0.2], "other": [0.2, 0.1]}
    pl.DataFrame(audiences).write_csv(rates)
    options = ("--size", 500, "--batches", 2, "--runs", 2, "--method", "bayes")
    results.append(
        run_command("simulate", spec, "--rates", rates, *options, "--plot", directory / "a.svg")
    )
    return extract_numbers(results)


def run_python_api(names, _):
    factor, number, *_ = names
    experiment, history, results = Experiment.from_dict(make_spec(names)), make_history(names), []
    for library in (pl, pd):
        frame = library.DataFrame(history)
        policy = leafwise.fit(experiment, frame, salt="0")
        decisions = policy.decide_many(frame)
        assert decisions[decisions.columns[0]].to_list() == make_unit_ids(600)
        features = library.DataFrame({name: history[name] for name in (factor, number)})
        tree = LossTree(min_leaf=10).fit(features, history["converted"])
        results += [
            leafwise.analyze(experiment, frame).model_dump(),
            decisions["probability"].to_list(),
            tree.predict_proba(features).tolist(),
        ]
    return extract_numbers(results)


@pytest.fixture(scope="module", params=[run_services, run_file_commands, run_python_api])
def workflow(request, tmp_path_factory):
    """A function from names to all the numbers that result, and its result for plain names."""
    return request.param, request.param(PLAIN_NAMES, tmp_path_factory.mktemp("plain") / "data")


@pytest.mark.parametrize("category", SPECIAL_NAMES)
def test_special_names_match_plain_name_results(workflow, category, tmp_path):
    run_workflow, expected = workflow
    assert len(expected) > 1000
    assert run_workflow(SPECIAL_NAMES[category], tmp_path / "d[a]t*a'") == pytest.approx(expected)


@pytest.mark.parametrize("covariate", ["Offer", "Batch", "Converted", "expected_profit"])
def test_covariate_named_like_output_column_round_trips(covariate, tmp_path):
    spec, list_path, output_path = (
        tmp_path / name for name in ("spec.json", "list.csv", "out.csv")
    )
    covariates = [{"name": covariate, "levels": ["x", "y"]}]
    spec.write_text(json.dumps(DEFAULT_SPEC | {"name": "trial", "covariates": covariates}))
    list_path.write_text(f"unit_id,{covariate},spend\nu0,x,90\nu1,y,80\n")
    run_command("assign", spec, list_path, "--out", output_path)
    pl.read_csv(output_path).with_columns(converted=1).write_csv(output_path)
    history = read_history(Experiment.load(spec), output_path)
    assert (history.covariates.tolist(), history.spend) == ([[0], [1]], None)
    assert history.has_batches


@pytest.mark.parametrize(("prefix", "status"), [("", 400), ("# YAML\n", 422)])
def test_lone_surrogate_in_spec_is_rejected(api, prefix, status):
    for path, fields in {
        "offers[0].payload": {"offers": [{"name": "a", "payload": "cut \ud83d"}]},
        "offers[0].payload.a[0].\\ud83d": {
            "offers": [{"name": "a", "payload": {"a": [{"\ud83d": 1}]}}]
        },
        "offers[1]": {"offers": ["a", "\ud83d"]},
        "goal": {"goal": "\ud83d"},
        "covariates[0].levels[1]": {"covariates": [{"name": "c", "levels": ["a", "\ud83d"]}]},
    }.items():
        response = api.send_request("PUT", content=prefix + json.dumps(DEFAULT_SPEC | fields))
        assert response.status_code == status
        assert f"{path}: {LONE_SURROGATE}" in response.json()["detail"]
    assert api.http.get("/v1/experiments").json() == []

    payload = {"\N{DOG}": "\N{GRINNING FACE}"}
    spec = DEFAULT_SPEC | {"offers": [{"name": "\N{CAT}", "payload": payload}]}
    api.request_json("PUT", content=prefix + json.dumps(spec))
    decision = api.decide("u")
    assert (decision["offer"], decision["payload"]) == ("\N{CAT}", payload)
    rule = {"cases": [{"offer": "\ud83d"}]}
    response = api.send_request("POST", "/evaluate", content=prefix + json.dumps(rule))
    assert f"cases[0].offer: {LONE_SURROGATE}" in response.json()["detail"]


def test_lone_surrogate_in_python_spec_is_rejected():
    with pytest.raises(BadInput, match=r"offers\[0\].payload: text: contains the lone surrogate"):
        Experiment.from_dict(
            DEFAULT_SPEC | {"name": "x", "offers": [{"name": "a", "payload": {"text": "\udc00"}}]}
        )


def test_lone_surrogate_rejects_only_affected_item(api):
    api.apply_spec()
    api.decide_many(["u0", "u1"])
    response = api.send_request(
        "POST", "/decide", content=json.dumps({"context": {"age": "\ud83d"}})
    )
    assert response.status_code == 400
    assert f"context.age: {LONE_SURROGATE}" in response.json()["detail"]
    events = [
        {"type": "conversion", "goal": "click", "unit_id": unit_id}
        for unit_id in ("u0", "\ud83d", "u1")
    ]
    for body in (json.dumps(events), "\n".join(map(json.dumps, events))):
        receipt = api.http.post("/v1/events", content=body).json()
        [rejected] = receipt["rejected"]
        assert (receipt["accepted"], rejected["index"]) == (2, 1)
        assert f"unit_id: {LONE_SURROGATE}" in rejected["reason"]
    api.advance_past_window()
    report = api.get_report()
    assert (report["units"], sum(offer["conversions"] for offer in report["offers"])) == (2, 2)


def test_change_descriptions_omit_unchanged_fields(api):
    api.apply_spec(contrasts=[["a", "b"]])
    api.decide("u", exclude=["c"])
    status = api.apply_spec(contrasts=[["a", "b"]], offers=["a", "b", "c", "d"])
    assert status["waiting"] == ["add 'd'"]
    api.close_batch()
    assert "offer_positions" not in json.dumps(api.request_json("GET", "/history"))


def test_payload_change_from_0_to_false_is_applied(api):
    api.apply_spec(offers=[{"name": "a", "payload": {"enabled": 0}}])
    api.apply_spec(offers=[{"name": "a", "payload": {"enabled": False}}])
    assert api.decide("u")["payload"]["enabled"] is False
    assert "payload of 'a'" in api.request_json("GET", "/history")[-1]["reason"]
