import json

import numpy as np
import pytest
from typer.testing import CliRunner

from leafwise import BadInput, Experiment
from leafwise.files.audience_tables import read_audience_rates
from leafwise_services.cli.main import app
from support.paths import ROOT
from support.processes import run_cli

SPEC_PATH, RATES_PATH = ROOT / "examples/welcome.yaml", ROOT / "examples/welcome-rates.csv"


def run_simulation(*arguments):
    command = ["simulate", "--json", "--runs", "3", *map(str, arguments)]
    [market] = json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)[
        "markets"
    ]
    return market, {method["name"]: method for method in market["methods"]}


def test_bayes_has_lowest_regret_and_result_is_plotted(tmp_path):
    flags = ["--market", "dog-portraits", "--runs", 3, "--plot", tmp_path / "plot.svg"]
    process = run_cli("simulate", *flags, "--json")
    [market] = json.loads(process.stdout)["markets"]
    bayes, *others = market["methods"]
    assert (bayes["name"], bayes["segments"]) == ("bayes", 3)
    assert all(bayes["regret"]["high"] < other["regret"]["low"] for other in others)
    assert "knowing every rate" in (tmp_path / "plot.svg").read_text()


def test_listed_rates_yield_expected_profits():
    market, methods = run_simulation("--rates", "1%, 0.03", "--size", 10**9, "--batches", 4)
    assert (market["units"], market["best_profit_per_unit"]) == (4 * 10**9, 0.03)
    profits = {name: method["profit_per_unit"]["mean"] for name, method in methods.items()}
    adaptive_profit = (0.02 + 3 * (0.2 * 0.02 + 0.8 * 0.03)) / 4
    expected = dict.fromkeys(["bayes", "cart", "thompson"], adaptive_profit)
    assert profits == pytest.approx(expected | {"rollout": 0.0275, "uniform": 0.02})


def test_regret_is_undefined_for_equal_rates():
    _, methods = run_simulation("--rates", "0.1,0.1", "--method", "uniform")
    assert methods["uniform"]["regret"] is None
    assert "alike" in methods["uniform"]["reason"]


def test_simulation_is_deterministic_per_seed():
    arguments = (SPEC_PATH, "--rates", RATES_PATH, "--method", "bayes", "--method", "thompson")
    market, methods = run_simulation(*arguments)
    assert methods["bayes"]["regret"]["mean"] < methods["thompson"]["regret"]["mean"]
    assert run_simulation(*arguments)[0] == market != run_simulation(*arguments, "--seed", 1)[0]


def test_rates_file_accepts_european_csv_format(tmp_path):
    text = "My guesses\n\n" + RATES_PATH.read_text().replace(",", ";").replace(".", ",") + ";;;;;\n"
    (tmp_path / "rates.csv").write_text(text, "utf-16")
    expected, actual = (
        read_audience_rates(Experiment.load(SPEC_PATH), path)
        for path in (RATES_PATH, tmp_path / "rates.csv")
    )
    np.testing.assert_equal(tuple(actual), tuple(expected))
    assert (expected.shares[0], expected.rates[0, 0]) == pytest.approx((0.45, 0.04))


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        ("4.0%", "4.0", "line 2.*is no rate"),
        ("phone", "Total", "no level"),
        ("plain", "x", "plain"),
    ],
)
def test_invalid_rates_file_is_rejected(tmp_path, old, new, expected_message):
    (tmp_path / "rates.csv").write_text(RATES_PATH.read_text().replace(old, new, 1))
    with pytest.raises(BadInput, match=expected_message):
        run_simulation(SPEC_PATH, "--rates", tmp_path / "rates.csv")


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--market", "headline"], "did you mean 'headlines'"),
        (["--method", "bays"], "did you mean 'bayes'"),
        (["--rates", "0,01"], "is not a rate"),
        ([SPEC_PATH], "--rates"),
        ([SPEC_PATH, "--rates", "1%,2%"], "one each for discount"),
        (["--plot", "result.doc"], ".png"),
        (["--amounts", "60"], "give the rates that the amounts belong to"),
        (["--rates", "1%,2%", "--amounts", "1,200,1,050"], "'050' is not an amount"),
        (["--rates", "1%,2%", "--amounts", "5,6,7"], "got 3 amounts for 2 rates"),
        (["--rates", "1%,2%", "--amounts", "0"], "each must be from"),
        (["--rates", "1%,2%", "--amounts", "5", "--amount-sd", "nan"], "must be from 0"),
        (["--rates", "1%,2%", "--amount-sd", "5"], "needs each offer's mean amount"),
        ([SPEC_PATH, "--rates", RATES_PATH, "--amounts", "60"], "set `outcome: value`"),
    ],
)
def test_invalid_options_are_rejected(arguments, expected_message):
    with pytest.raises(BadInput, match=expected_message):
        run_simulation(*arguments)


def test_identical_runs_print_zero_interval_width():
    flags = ["--rates", "1%,1.2%,1.5%", "--size", "20000", "--batches", "5", "--runs", "3"]
    assert "0.01233 ± 0 " in run_cli("simulate", *flags, "--method", "uniform").stdout


SHOP_SPEC = """{name: shop, goal: order, cost: 0.1, batches: {size: 100000000, count: 2},
    offers: [{name: plain, margin: 0.4, control: true, cost: 0}, {name: coupon, margin: 0.2}],
    covariates: [{name: customer, levels: [new, returning]}]}"""
SHOP_RATES = (
    "customer,plain,coupon,plain amount,coupon amount\nnew,2%,4%,50,100\nreturning,2%,4%,100,50\n"
)


def write_shop_files(directory, rates=SHOP_RATES):
    (directory / "shop.yaml").write_text(SHOP_SPEC)
    (directory / "rates.csv").write_text(rates)
    return directory / "shop.yaml", "--rates", directory / "rates.csv"


def test_amounts_by_audience_decide_profit(tmp_path):
    arguments = write_shop_files(tmp_path)
    market, methods = run_simulation(*arguments, "--method", "bayes", "--method", "rollout")
    # By audience, plain earns 0.4 and 0.8, and coupon earns 0.7 and 0.3.
    assert market["best_profit_per_unit"] == pytest.approx(0.75)
    assert (market["baseline"], market["baseline_money_per_unit"]) == ("plain", pytest.approx(0.6))
    last_profits = {name: method["batches"][1]["mean"] for name, method in methods.items()}
    assert last_profits == pytest.approx({"bayes": 0.8 * 0.75 + 0.2 * 0.55, "rollout": 0.6})


def test_designs_select_offer_by_margin_times_amount(tmp_path):
    command = ["simulate", "--json", "--runs", "2", *map(str, write_shop_files(tmp_path))]
    command += ["--objective", "best_offer", "--method", "q_myopic"]
    [market] = json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)[
        "markets"
    ]
    # Coupon has the higher rate and revenue, and the lower profit.
    assert market["designs"][0]["right"] == [1, 1]


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [(",100\n", ",\n", "line 2.*is not a mean amount"), ("coupon amount", "x", "'coupon amount'")],
)
def test_invalid_amount_column_is_rejected(tmp_path, old, new, expected_message):
    with pytest.raises(BadInput, match=expected_message):
        run_simulation(*write_shop_files(tmp_path, SHOP_RATES.replace(old, new)))


def test_money_excludes_info_value():
    _, methods = run_simulation("--market", "dog-portraits", "--method", "uniform")
    rates = np.average([(3, 14, 8), (15, 2, 5), (2, 3, 14)], axis=0, weights=(2, 1, 1)) / 1000
    expected_money = np.mean(rates * (1.16, 1.98, 3.825)) - 0.004
    assert methods["uniform"]["money_per_unit"]["mean"] == pytest.approx(expected_money)
