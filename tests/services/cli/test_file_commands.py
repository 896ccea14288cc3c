"""Tests of the commands that read files, including ad platforms' export formats."""

import json

import pytest

from leafwise import Experiment
from support.api_client import DEFAULT_SPEC
from support.paths import get_reference_path
from support.processes import run_cli

META_EXPORT = """\ufeffCampaign name,Ad Set Name,Age,Gender,Body,Reach,Impressions,Link clicks,link clicks,Amount spent (USD),Reporting starts,Reporting ends
,,,,,2500,5002,62,62,50.02,2027-01-04,2027-01-10
Spring: 10% off,Broad,25-34,female,"Two
lines",900,2000,30,30,20.00,2027-01-04,2027-01-10
Spring: 10% off,Broad,Unknown,unknown,x,2,2,,,0.02,2027-01-04,2027-01-10
no # plain,Broad,65+,male,x,1800,3000,31,31,30.00,2027-01-04,2027-01-10
no # plain,Broad,35-44,male,x,0,0,1,1,0,2027-01-04,2027-01-10
"""  # noqa: E501
GOOGLE_EXPORT = """Campaign report
January 11, 2027 - January 17, 2027
Campaign status\tCampaign\tImpr.\tConversions\tCost
Enabled\tBrand\t"2,472,851"\t10.50\t"1,200.00"
Paused\tGeneric\t900\t --\t3.10
Total: Account\t --\t"2,473,751"\t10.50\t"1,203.10"
"""


def run_cli_json(*arguments):
    process = run_cli(*arguments, "--json")
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.mark.parametrize(
    ("content", "offers", "covariates", "totals"),
    [
        (META_EXPORT.encode(), ["no # plain", "Spring: 10% off"], ["age", "gender"], (5002, 62)),
        (GOOGLE_EXPORT.encode("utf-16"), ["Brand", "Generic"], [], (2_473_751, 10.5)),
    ],
    ids=["meta", "google"],
)
def test_drafted_spec_reads_source_export(tmp_path, content, offers, covariates, totals):
    export, spec = tmp_path / "week 1.csv", tmp_path / "spec.yaml"
    export.write_bytes(content)
    assert run_cli("init", export, "--out", spec).returncode == 0
    experiment = Experiment.load(spec)
    assert (experiment.offer_names, [covariate.name for covariate in experiment.covariates]) == (
        offers,
        covariates,
    )
    report = run_cli_json("analyze", spec, export)
    assert (report["units"], sum(offer["conversions"] for offer in report["offers"])) == totals
    assert "may hold your edits" in run_cli("init", export, "--out", spec).stderr


def test_plan_targets_oldest_group_in_meta_export():
    files = (
        get_reference_path("specs/giving-guide.yaml"),
        get_reference_path("data/meta_ads_video_age_gender.csv"),
    )
    rows = [
        row
        for row in run_cli_json("plan", *files, "--size", "100,000")["rows"]
        if not row["randomized"]
    ]
    assert sum(row["units"] for row in rows if row["audience"]["age"] == ["65+"]) > 70_000


def test_assign_does_not_overwrite_input(tmp_path):
    (tmp_path / "spec.json").write_text(json.dumps(DEFAULT_SPEC | {"name": "n"}))
    (tmp_path / "list.csv").write_text("age\nold\n")
    process = run_cli(
        "assign", tmp_path / "spec.json", tmp_path / "list.csv", "--out", tmp_path / "list.csv"
    )
    assert (process.returncode, (tmp_path / "list.csv").read_text()) == (2, "age\nold\n")


def write_weekly_export(directory, week_index, days=None, clicks=90.5):
    first_day, last_day = days or (7 * week_index + 1, 7 * week_index + 7)
    rows = [
        f"{offer},{age},3000,{clicks if offer == 'b' else 30 + week_index}"
        for offer in "abc"
        for age in ("old", "young")
    ]
    lines = ["offer,age,impressions,conversions,reporting starts,reporting ends"]
    lines += [f"{row},2027-01-{first_day:02},2027-01-{last_day:02}" for row in rows]
    path = directory / f"week-{week_index}.csv"
    path.write_text("\n".join(lines))
    return path


def test_import_matches_analyze_and_is_idempotent(api, tmp_path):
    (tmp_path / "spec.json").write_text(json.dumps(api.apply_spec()["spec"]))
    files = [write_weekly_export(tmp_path, 1), write_weekly_export(tmp_path, 0), "--randomized"]
    first_import = run_cli_json("import", "trial", *files, "--url", api.url)["batches"]
    assert [(entry["file"][-5], entry["batch"], entry["units"]) for entry in first_import] == [
        ("0", 0, 18_000),
        ("1", 1, 18_000),
    ]
    assert api.get_status()["progress"]["mature"] == 18_000
    assert api.request_json("POST", "/close-batch")["batch"] == 2
    live_report, offline_report = (
        api.get_report(),
        run_cli_json("analyze", tmp_path / "spec.json", *files),
    )
    for field in ("units", "offers", "effects", "segments"):
        assert live_report[field] == offline_report[field]

    second_import = run_cli_json("import", tmp_path / "spec.json", *files, "--url", api.url)[
        "batches"
    ]
    assert [entry["batch"] for entry in second_import] == [None, None]
    overlap = run_cli(
        "import", "trial", write_weekly_export(tmp_path, 2, (14, 20)), "--url", api.url
    )
    assert overlap.returncode == 2
    assert "week-1.csv" in overlap.stderr
    assert "week-2.csv" in overlap.stderr
    assert api.get_report() | {"as_of": 0} == live_report | {"as_of": 0}
    assert api.send_request("PUT", json=DEFAULT_SPEC | {"offers": ["a", "b"]}).status_code == 409

    api.run_batch_with_winner("b")
    assert api.get_report()["units"] == 36_600


def test_chunked_import_uploads_all_rows(api, tmp_path):
    api.apply_spec(covariates=[{"name": "income", "type": "number"}])
    rows = [
        f"{index},{index / 7 if index % 9 else ''},{'abc'[index % 3]},{int(index % 50 == 0)}"
        for index in range(20_000)
    ]
    (tmp_path / "rows.csv").write_text("\n".join(["unit_id,income,offer,converted", *rows]))
    run_cli_json("import", "trial", tmp_path / "rows.csv", "--randomized", "--url", api.url)
    report = api.get_report()
    assert (report["units"], sum(offer["conversions"] for offer in report["offers"])) == (
        20_000,
        400,
    )
    assert report["unread"][0]["missing"] == 2_223


def test_import_rejects_same_batch_with_new_outcomes(api, tmp_path):
    api.apply_spec()
    text = "unit_id,age,offer,probability,batch,converted\n1,old,a,0.3,0,{}\n2,old,,0.1,0,0\n"
    for name, converted, expected_exit_code in (("early.csv", 0, 0), ("late.csv", 1, 2)):
        (tmp_path / name).write_text(text.format(converted))
        assert (
            run_cli("import", "trial", tmp_path / name, "--url", api.url).returncode
            == expected_exit_code
        )
    assert (api.get_report()["units"], api.get_report()["no_offer"]) == (1, 1)


def test_as_of_option_selects_mature_rows(tmp_path):
    (tmp_path / "spec.json").write_text(json.dumps(DEFAULT_SPEC | {"name": "n", "window": "7d"}))
    rows = ["age,offer,decided_at,converted_at", "old,a,2999-01-01,", "old,b,2999-01-09,"]
    (tmp_path / "log.csv").write_text("\n".join(rows))
    arguments = ("analyze", tmp_path / "spec.json", tmp_path / "log.csv")
    assert "pass `--as-of`" in run_cli(*arguments).stderr
    report = run_cli_json(*arguments, "--as-of", "2999-01-10")
    assert (report["units"], report["pending"]) == (2, 1)
