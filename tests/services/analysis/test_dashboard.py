"""Browser tests of the dashboard, in Chromium."""

import csv
import itertools
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from playwright.sync_api import expect, sync_playwright

import leafwise
from leafwise.simulation.builtin_markets import create_dog_portraits_market
from leafwise.simulation.market import resize_market
from leafwise_services.analysis.dashboard.charts import format_number
from leafwise_services.analysis.dashboard.rendering import render_standalone_page
from leafwise_services.campaigns.demo import run_demo
from leafwise_services.campaigns.driver import CampaignDriver
from leafwise_services.runtime.api_keys import create_key
from support.api_client import DEFAULT_SPEC, HOUR_SECONDS, make_unit_ids, run_embedded_services
from support.processes import run_cli

VIEWPORT_WIDTHS = {"desktop": 1100, "phone": 360}
MARKUP_NAMES = [
    "<img src=x onerror=alert(1)>",
    "<script>alert(2)</script>",
    "\"'><svg onload=alert(3)>{{7*7}}",
]
SCREENSHOT_DIRECTORY = os.environ.get("SCREENSHOTS")  # if set, screenshots are saved here

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser(missing):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        missing("the dashboard", "Install Chromium.")
    with sync_playwright() as playwright:
        flags = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def page(browser):
    """A page that fails the test on a console error, a dialog or an external request."""
    page, violations = browser.new_page(), []
    page.on("console", lambda message: message.type == "error" and violations.append(message.text))
    page.on("pageerror", lambda error: violations.append(error))
    page.on("dialog", lambda dialog: (violations.append(dialog.message), dialog.dismiss()))
    page.on(
        "request",
        lambda request: (
            re.match("http://127.0.0.1:|file:|data:", request.url) or violations.append(request.url)
        ),
    )
    yield page
    page.close()
    assert violations == []


def import_batches(api, tmp_path, rows, **fields):
    """Import two batches from `rows` of (context, offer, unit count, conversion rate)."""
    api.apply_spec(**fields)
    with (tmp_path / "rows.csv").open("w") as file:
        writer = csv.writer(file)
        writer.writerow([*rows[0][0], "offer", "impressions", "conversions", "batch"])
        rng = np.random.default_rng(0)
        for batch, (context, offer, units, rate) in itertools.product((0, 1), rows):
            writer.writerow([*context.values(), offer, units, rng.binomial(units, rate), batch])
    result = run_cli("import", api.name, tmp_path / "rows.csv", "--randomized", url=api.url)
    assert result.returncode == 0, result.stderr
    api.request_json("POST", "/close-batch")


@pytest.fixture(scope="module")
def populated_api(tmp_path_factory):
    data_directory = tmp_path_factory.mktemp("data")
    with run_embedded_services(data_directory) as api:
        market = resize_market(
            create_dog_portraits_market(), 100_000 if SCREENSHOT_DIRECTORY else 20_000, None
        )
        run_demo(CampaignDriver(market.experiment, api.http, api.clock), market, 0)
        api.send_events({"type": "conversion", "unit_id": MARKUP_NAMES[0]})
        api.for_experiment("empty").apply_spec()

        levels_by_covariate = {
            name: ["yes", "no"] for name in ("returning", "subscriber", "on a phone", "urban")
        }
        levels_by_covariate["age"] = ["18-24", "25-34", "35-44", "45 and over"]
        contexts = [
            dict(zip(levels_by_covariate, context, strict=True))
            for context in itertools.product(*levels_by_covariate.values())
        ]
        covariates = [
            {"name": name, "levels": levels} for name, levels in levels_by_covariate.items()
        ]
        rng, offers = np.random.default_rng(1), [f"offer {index}" for index in range(100)]
        base_rates = rng.uniform(0.01, 0.08, len(contexts))
        rows = [
            (context, offer, 50_000, base_rate * rng.uniform(0.6, 1))
            for context, base_rate in zip(contexts, base_rates, strict=True)
            for offer in offers[:6]
        ]
        import_batches(
            api.for_experiment("segments"),
            data_directory,
            rows,
            offers=offers[:6],
            covariates=covariates,
            batches={"size": 10**9},
        )
        rows = [
            ({"age": age}, offer, 2_000, rng.uniform(0.01, 0.05))
            for age in ("old", "young")
            for offer in offers
        ]
        import_batches(api.for_experiment("offers"), data_directory, rows, offers=offers)
        import_batches(
            api.for_experiment("best"),
            data_directory,
            rows,
            offers=offers,
            objective="best_offer",
            batches={"size": 10**6, "count": 4},
        )
        yield api


def open_page(page, url, screenshot_name, width="desktop"):
    page.set_viewport_size({"width": VIEWPORT_WIDTHS[width], "height": 800})
    page.goto(url)
    expect(page.get_by_text("eing prepared")).to_have_count(0)
    if SCREENSHOT_DIRECTORY:
        page.screenshot(
            path=Path(SCREENSHOT_DIRECTORY, f"{screenshot_name}-{width}.png"), full_page=True
        )
    assert page.evaluate("document.documentElement.scrollWidth") <= VIEWPORT_WIDTHS[width]
    assert not re.search(r"\b(nan|None|inf)\b", page.inner_text("main"))


@pytest.mark.parametrize("width", VIEWPORT_WIDTHS)
def test_index_page_shows_gain_and_state(populated_api, page, width):
    open_page(page, populated_api.url, "list", width)
    demo = page.locator("section", has_text="dog-portraits")
    report = populated_api.for_experiment("dog-portraits").get_report()
    gain = report["benchmarks"]["scientist"]["delta"] * sum(b["units"] for b in report["batches"])
    expect(demo).to_contain_text(f"+{gain:,.0f}")
    expect(demo).to_contain_text("finished")


@pytest.mark.parametrize("width", VIEWPORT_WIDTHS)
def test_experiment_page_matches_report(populated_api, page, width):
    open_page(page, f"{populated_api.url}/experiments/dog-portraits", "demo", width)
    report = populated_api.for_experiment("dog-portraits").get_report()
    assert page.locator("#learned li").all_inner_texts() == report["summary"]
    expect(page.locator(".leaf")).to_have_count(len(report["segments"]))
    expect(page.locator("#profit polyline")).to_have_count(4)
    expect(page.locator("#traffic .bar")).to_have_count(4)
    expect(page.locator("#health")).to_contain_text("goal: is required")
    expect(page.locator("#history tbody tr")).to_have_count(5)
    for section in page.locator("section:has(figure)").all():
        assert section.locator("table").count() >= 1
        assert section.locator(".unit").count() >= section.locator("figure").count()
    colours = page.locator("main :has(> .swatch)").evaluate_all(
        "all => all.map(e => [e.innerText, getComputedStyle(e.children[0]).backgroundColor])"
    )
    assert (
        len({tuple(pair) for pair in colours})
        == len(dict(colours))
        == len(dict(map(reversed, colours)))
    )


@pytest.mark.parametrize("width", VIEWPORT_WIDTHS)
@pytest.mark.parametrize(
    ("name", "selector", "count"),
    [
        ("empty", "#start .command", 2),
        ("segments", ".leaf", 32),
        ("offers", "#traffic .legend li", 8),
        ("best", "#best-offer .bar", 2),
    ],
)
def test_experiment_page_renders_edge_cases(populated_api, page, width, name, selector, count):
    open_page(page, f"{populated_api.url}/experiments/{name}", name, width)
    expect(page.locator(selector)).to_have_count(count)


def test_context_form_matches_preview_and_logs_nothing(populated_api, page):
    api = populated_api.for_experiment("segments")
    open_page(page, f"{populated_api.url}/experiments/segments", "tried")
    before = api.get_report()
    for context in (
        {"age": "25-34", "urban": "no"},
        {"returning": "yes", "age": "45 and over", "urban": ""},
    ):
        for name, level in context.items():
            page.locator("#try").get_by_label(name).select_option(level)
        page.get_by_role("button", name="Show").press("Enter")
        [decision] = api.request_json(
            "POST", "/preview", json={"requests": [{"context": context}]}
        )["decisions"]
        expect(page.locator("#context-result h3")).to_contain_text(
            f"Segment {decision['segment']}:"
        )
    assert api.get_report() == before


def test_plan_download_matches_api(populated_api, page):
    open_page(page, f"{populated_api.url}/experiments/dog-portraits", "plan")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download the plan").press("Enter")
    rows = list(csv.DictReader(download.value.path().read_text().splitlines()))
    size = sum(int(row["units"]) for row in rows)
    served_rows = populated_api.for_experiment("dog-portraits").request_json(
        "GET", f"/plan?size={size}"
    )["rows"]
    assert [row["ad_set_name"] for row in rows] == [row["ad_set_name"] for row in served_rows]


def test_sign_in_refresh_and_controls_work_by_keyboard(tmp_path, page):
    keys = {
        scope: create_key(tmp_path / "keys.json", frozenset([scope]), None)[1]
        for scope in ("read", "track", "admin")
    }
    with run_embedded_services(tmp_path) as anonymous_api:
        api = anonymous_api.with_key(keys["admin"])
        open_page(page, api.url, "sign-in", "phone")
        for scope in ("track", "read"):
            page.get_by_label("Read key").fill(keys[scope])
            page.keyboard.press("Enter")
            expect(page.get_by_role("alert")).to_have_count(int(scope == "track"))
        expect(page.get_by_text("leafwise apply spec.yaml")).to_be_visible()
        api.apply_spec()
        page.get_by_role("link", name="trial").press("Enter")
        page.get_by_label("Admin key").fill(keys["admin"])
        api.decide_many(make_unit_ids(321))
        api.advance_past_window()
        expect(page.locator("#learned")).to_contain_text("321")

        page.keyboard.press("Tab")  # the refreshes have preserved the focus
        page.keyboard.press("Enter")
        expect(page.locator("#heading")).to_contain_text("Batch 1")
        for button, state in (("Pause", "paused"), ("Resume", "running")):
            page.get_by_role("button", name=button).press("Enter")
            expect(page.locator("#heading .state")).to_have_text(state)
        assert (page.evaluate("document.cookie"), keys["read"] in page.content()) == ("", False)
        cookie = {"cookie": f"leafwise_key={keys['admin']}"}
        assert anonymous_api.send_request("POST", "/pause", headers=cookie).status_code == 401
        page.goto("about:blank")


def test_markup_in_names_is_escaped(api, tmp_path, page):
    api = api.for_experiment(MARKUP_NAMES[0])
    fields = {
        "offers": MARKUP_NAMES,
        "covariates": [{"name": MARKUP_NAMES[1], "levels": MARKUP_NAMES}],
    }
    rows = [
        ({MARKUP_NAMES[1]: level}, offer, 5_000, 0.02 + 0.04 * (offer == level))
        for level in MARKUP_NAMES
        for offer in MARKUP_NAMES
    ]
    import_batches(api, tmp_path, rows, **fields)
    (tmp_path / "spec.json").write_text(json.dumps(DEFAULT_SPEC | fields | {"name": api.name}))
    files = [tmp_path / "spec.json", tmp_path / "rows.csv", "--randomized"]
    assert run_cli("analyze", *files, "--html", tmp_path / "report.html").returncode == 0
    page.goto(api.url)
    page.get_by_role("link", name=MARKUP_NAMES[0]).click()
    assert "default-src 'none'" in api.http.get(page.url).headers["content-security-policy"]
    for url in (page.url, (tmp_path / "report.html").as_uri()):
        open_page(page, url, f"hostile-{url[:4]}")
        assert page.locator("main img, main script, main [onload]").count() == 0
        expect(page.locator("h1")).to_contain_text(MARKUP_NAMES[0])
        assert page.locator("#traffic .legend li").all_inner_texts() == MARKUP_NAMES
        assert sorted(page.locator(".leaf b").all_inner_texts()) == sorted(MARKUP_NAMES)
        page.locator("#try select").select_option(MARKUP_NAMES[2])
        page.get_by_role("button", name="Show").click()
        expect(page.locator("#context-result td").first).to_have_text(MARKUP_NAMES[2])


SHOP_GOAL = "<b>unsubscribe</b>"
PUSHY_OFFER = "</title><img src=x>"
# By offer: the order rate, the mean amount, the mean delay in hours, and the unsubscribe rate.
SHOP_MARKET = {
    "plain": (0.08, 50, 4, 0.01),
    "premium": (0.10, 150, 30, 0.01),
    PUSHY_OFFER: (0.20, 25, 1, 0.12),
    None: (0.04, 50, 10, 0.0),
}


def send_shop_traffic(api, rng, prefix, unit_count, elapsed_hours):
    """Assign units, advance the clock, and send the events that have happened by then."""
    unit_ids, started_at, events = make_unit_ids(unit_count, prefix), api.clock(), []
    for unit_id, offer in zip(unit_ids, api.decide_offers(unit_ids), strict=True):
        rate, amount, mean_delay, unsubscribe_rate = SHOP_MARKET[offer]
        event, delay = {"type": "conversion", "unit_id": unit_id}, rng.exponential(mean_delay)
        if rng.random() < rate and delay < elapsed_hours:
            value, time = rng.gamma(4, amount / 4), started_at + HOUR_SECONDS * delay
            events.append(event | {"goal": "click", "value": value, "time": time})
        if rng.random() < unsubscribe_rate:
            events.append(event | {"goal": SHOP_GOAL, "time": started_at + 60})
    next(event for event in events if "value" in event)["value"] = 1e6  # for the cap to remove
    api.clock.advance(HOUR_SECONDS * elapsed_hours)
    api.send_events(*events)
    api.request_json("POST", "/close-batch")


@pytest.fixture(scope="module")
def shop_api(tmp_path_factory):
    """`shop` has two mature batches and a pending one. Every window of `open` is open."""
    fields = {
        "offers": [{"name": name, "margin": 0.4} for name in SHOP_MARKET if name],
        "guardrails": [{"goal": SHOP_GOAL, "max_increase": 0.02}],
        "measure_no_offer": True,
        "window": "7d",
    }
    with run_embedded_services(tmp_path_factory.mktemp("shop")) as api:
        rng = np.random.default_rng(0)
        for name, elapsed_hours in {"shop": (170, 170, 12), "open": (24,)}.items():
            experiment_api = api.for_experiment(name)
            experiment_api.apply_spec(**fields)
            for batch, hours in enumerate(elapsed_hours):
                send_shop_traffic(experiment_api, rng, f"{name}{batch}-", 3_000, hours)
        yield api


def open_current_page(page, api, width):
    """Open the page of `api`'s experiment on an up-to-date report, and return that report."""
    report = api.get_report()
    open_page(page, f"{api.url}/experiments/{api.name}", api.name, width)
    assert page.locator("#learned li").all_inner_texts() == report["summary"]
    assert page.locator("main img, main h3 b").count() == 0
    return report


def read_table_rows(page, selector):
    return page.locator(f"{selector} tbody tr").evaluate_all(
        "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    )


def test_open_windows_show_delay_curves_and_projections(shop_api, page):
    report = open_current_page(page, shop_api.for_experiment("open"), "phone")
    assert page.locator("#delays .label").first.bounding_box()["width"] > 100
    assert report["batches"] == []
    assert page.locator("#delays polyline title").all_text_contents() == [*SHOP_MARKET][:3]
    assert page.locator("#delays .plot text").all_text_contents()[-3:] == ["6h", "1d", "7d"]
    rows = read_table_rows(page, "#delays details:first-of-type")
    for delay, (name, *rates, pending) in zip(report["delays"], rows, strict=True):
        fields = ("observed_rate", "projected_rate", "projected_low", "projected_high")
        expected_rates = [100 * delay[field] for field in fields]
        assert list(map(float, rates)) == pytest.approx(expected_rates, rel=0.005)
        assert (name, pending) == (delay["offer"], f"{delay['pending_trials']:,.0f}")
    expect(page.locator("#guardrails")).to_contain_text("Not measured for premium")
    expect(page.locator("#learned")).not_to_contain_text("Profit so far")


def test_best_offer_with_open_windows_has_projections_and_no_ranking(api):
    offers = [name for name in SHOP_MARKET if name]
    batches = {"size": 10**5, "count": 4}
    api.apply_spec(offers=offers, objective="best_offer", batches=batches, window="7d")
    send_shop_traffic(api, np.random.default_rng(0), "u", 600, 24)
    assert api.get_report()["pick"] is None
    html = api.http.get(f"/experiments/{api.name}").text
    assert "Projected conversion rates" in html
    assert {"segments", "posteriors"}.isdisjoint(re.findall(r'<section id="(\w+)"', html))


def test_amounts_rank_offers_and_profit_has_baseline(shop_api, page):
    report = open_current_page(page, shop_api.for_experiment("shop"), "phone")
    gain = report["incremental_profit"]
    estimate, low, high = (
        format_number(gain[field], signed=True) for field in ("estimate", "low", "high")
    )
    expect(page.locator(".incremental-profit")).to_contain_text(
        f"against no offer {estimate} 95% interval {low} to {high}"
    )
    # The offer with the highest rate has a third of the profit of `premium`.
    posteriors = read_table_rows(page, "#posteriors details:first-of-type")
    (_, best_offer, _, low, high, _), *_ = posteriors
    assert (best_offer, float(low) < 0.10 * 150 * 0.4 < float(high)) == ("premium", True)
    assert "no offer" in [row[1] for row in posteriors]
    expect(page.locator("#effects h3").first).to_have_text("Overall, in profit")
    offers = [*report["offers"], report["no_offer_outcomes"]]
    assert [float(row[3]) for row in read_table_rows(page, "#offers")] == pytest.approx(
        [offer["mean_amount"] for offer in offers], rel=0.005
    )
    removed_amount = report["value_cap"]["removed_amount"]
    expect(page.locator("#value-cap")).to_contain_text(f"removed {removed_amount:,.0f}")


def test_suspended_offer_is_marked_in_every_section(shop_api, page):
    report = open_current_page(page, shop_api.for_experiment("shop"), "desktop")
    for section in ("traffic", "effects", "offers", "secondary", "delays", "posteriors"):
        text = page.locator(f"#{section}").text_content()
        assert text.count(PUSHY_OFFER) == text.count(f"{PUSHY_OFFER} (suspended)") > 0, section
    expect(page.locator("#guardrails")).to_contain_text(
        f"{PUSHY_OFFER} is suspended. At its suspension, its rate of “{SHOP_GOAL}” was at least"
    )
    label, _, low, _, verdict = read_table_rows(page, "#guardrails")[0]
    assert (label, verdict) == (f"{PUSHY_OFFER} (suspended) over plain", "violated")
    assert float(low) == pytest.approx(100 * report["guardrails"][1]["low"], rel=0.005)
    rates = [float(row[3].rstrip("%")) for row in read_table_rows(page, "#secondary > .scroll")]
    expected_rates = [100 * offer["rate"] for offer in report["secondary"][0]["offers"]]
    assert rates == pytest.approx(expected_rates, rel=0.005)
    open_page(page, shop_api.url, "shop-list", "phone")
    expect(page.locator("section", has_text="shop")).to_contain_text(f"⚠ {PUSHY_OFFER}")


def test_standalone_page_shows_changed_offer(tmp_path, page):
    rng = np.random.default_rng(0)
    rows = pl.DataFrame(
        list(itertools.product(range(8), MARKUP_NAMES)), ["batch", "offer"], orient="row"
    )
    rates = np.where((rows["offer"] == MARKUP_NAMES[0]) & (rows["batch"] < 5), 0.1, 0.04)
    conversions = rng.binomial(20_000, rates)
    rows = rows.with_columns(impressions=20_000, conversions=conversions, randomized=1)
    spec = DEFAULT_SPEC | {"name": "worn", "offers": MARKUP_NAMES, "covariates": []}
    experiment = leafwise.Experiment.from_dict(spec)
    report, policy = leafwise.analyze(experiment, rows), leafwise.fit(experiment, rows)
    (tmp_path / "report.html").write_text(render_standalone_page(report, policy), "utf-8")
    open_page(page, (tmp_path / "report.html").as_uri(), "changed", "phone")
    [(offer, batch, odds, _)] = read_table_rows(page, "#changes")
    assert (offer, batch) == (MARKUP_NAMES[0], "batch 5")
    assert float(odds.removeprefix("fell to ").rstrip("×")) == pytest.approx(0.375, abs=0.05)
    expect(page.locator(".incremental-profit")).to_contain_text("Not measured")
    expect(page.locator("#delays")).to_have_count(0)


def test_start_commands_run_as_displayed(api, page):
    api = api.for_experiment("it's $HOME")
    api.apply_spec(goal="sign 'up'")
    page.goto(api.url)
    page.get_by_role("link", name=api.name).click()
    expect(page.locator("#start .command")).to_have_count(2)
    script = "\n".join(page.locator("#start .command code").all_inner_texts())
    subprocess.run(["sh", "-ec", script], env={"no_proxy": "*", "PATH": os.defpath}, check=True)
    assert (api.get_report()["units"], api.get_report()["events"]["accepted"]) == (1, 1)
