import json

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

from leafwise import BadInput, Experiment
from leafwise.data.amounts import cap_amounts
from leafwise.data.counts import Counts
from leafwise.data.moments import Moments
from leafwise.statistics.hypothesis_tests import estimate_mean_difference
from leafwise.statistics.power import analyze_experiment_power
from leafwise_services.cli.main import app

SPEC = {
    "name": "shop",
    "goal": "order",
    "outcome": "value",
    "offers": [{"name": "plain", "margin": 0.4}, {"name": "coupon", "margin": 0.3, "cost": 0.05}],
}


def sample_amounts(mean, sd, size, rng):
    log_variance = np.log1p((sd / mean) ** 2)
    return mean * rng.lognormal(-log_variance / 2, log_variance**0.5, size)


def test_sample_size_gives_target_power_in_simulation():
    experiment, rng = Experiment.from_dict(SPEC), np.random.default_rng(0)
    rates, means, run_count = (0.02, 0.03), (60, 80), 600
    [treatment] = analyze_experiment_power(experiment, rates, 1, 0.8, 0.05, means, 60).rivals
    assert treatment.mean == pytest.approx(0.03 * 0.3 * 80 - 0.05)
    unit_count, rejection_count = treatment.units_needed, 0
    for _ in range(run_count):
        order_counts = rng.binomial(unit_count, rates)
        order_offers = np.repeat([0, 1], order_counts)
        amounts = sample_amounts(np.take(means, order_offers), 60, len(order_offers), rng)
        # There is a row per order, and then a row per offer for its other units.
        offer, value = np.append(order_offers, [0, 1]), np.append(amounts, [0, 0])
        units = np.append(np.ones(len(amounts)), unit_count - order_counts)
        counts = Counts(
            covariates=np.empty((len(offer), 0)),
            offer=offer,
            units=units,
            conversions=np.sign(value),
            value=value,
            value_squared=value**2,
        )
        gross = Moments.from_gross_profit(experiment, cap_amounts(experiment, counts))
        profits = gross.group_by((offer * 0, 1), (offer, 2)).apply_affine_transform(
            1.0, -np.array(experiment.impression_costs)
        )
        rejection_count += estimate_mean_difference(profits, unit_count).p_value < 0.05
    assert rejection_count / run_count == pytest.approx(0.8, abs=3 * (0.16 / run_count) ** 0.5)


def run_power(*arguments):
    command = ["power", "--json", *map(str, arguments)]
    return json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)


def test_history_supplies_rate_and_capped_amounts(tmp_path):
    rng = np.random.default_rng(1)
    converted = rng.random(20_000) < 0.2
    value = converted * sample_amounts(60, 30, len(converted), rng)
    value[converted.argmax()] = 1e12
    rows = {"offer": ["plain", "coupon"] * 10_000, "converted": converted, "value": value}
    pl.DataFrame(rows).write_csv(tmp_path / "past.csv")
    (tmp_path / "spec.json").write_text(json.dumps(SPEC))
    result = run_power(tmp_path / "spec.json", "--history", tmp_path / "past.csv", "--units", 5000)
    assert result["outcome"] == "profit"
    estimates = result["baseline_rate"], result["amount"], result["amount_sd"]
    assert estimates == pytest.approx((0.2, 60, 30), rel=0.06)


def test_variable_amounts_need_more_units():
    [constant], [variable] = (
        run_power("--rates", "2%,2.2%", "--amounts", 60, "--amount-sd", sd)["rivals"]
        for sd in (0, 60)
    )
    # A unit's variance is rate × (sd² + (1 − rate) × amount²).
    assert variable["units_needed"] / constant["units_needed"] == pytest.approx(2.02, abs=0.01)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ([], "give the baseline's rate"),
        (["--history", "past.csv"], "needs the spec"),
        (["--rates", "1%,2%", "--amount-sd", 5], "needs .*amounts"),
        (["--rates", "1%,2%", "--amounts", "5,6,7"], "got 3 amounts for 2 rates"),
    ],
)
def test_invalid_amount_options_are_rejected(arguments, expected_message):
    with pytest.raises(BadInput, match=expected_message):
        run_power(*arguments)
