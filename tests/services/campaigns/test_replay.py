import json

import numpy as np
import polars as pl
import pytest

from leafwise import BadInput, Experiment
from leafwise.files import history_from_frame
from leafwise_services.campaigns.replay import run_replay
from support.paths import get_reference_path
from support.processes import run_cli

SPEC = {"name": "past", "goal": "buy", "offers": ["a", "b"], "batches": {"size": 3000, "count": 3}}


def replay_rows(rows, **fields):
    experiment = Experiment.model_validate(SPEC | fields)
    return run_replay(experiment, history_from_frame(experiment, pl.DataFrame(rows)), seed=0)


def is_within_sampling_error(count, unit_count, expected_rate):
    """Return whether `count / unit_count` is within four standard errors of `expected_rate`."""
    return abs(count / unit_count - expected_rate) < 4 * np.sqrt(
        expected_rate * (1 - expected_rate) / unit_count
    )


def test_replay_is_unbiased_with_unequal_logged_shares():
    rows = {"offer": ["a", "b"], "impressions": [90_000, 10_000], "conversions": [9000, 3000]}
    result = replay_rows(rows)
    first, *_, last = result.batches
    assert result.uniform_profit_per_unit == pytest.approx(0.2)
    assert is_within_sampling_error(first.offers["b"], first.units, 0.5)
    assert is_within_sampling_error(last.offers["b"], last.units, 0.9)
    assert is_within_sampling_error(last.conversions, last.units, 0.9 * 0.3 + 0.1 * 0.1)


def test_replay_keeps_no_offer_at_same_rate_as_offers():
    rows = {"offer": ["a", "b"], "impressions": [20_000, 20_000], "conversions": [200, 200]}
    result = replay_rows(rows, cost=0.5)
    assert is_within_sampling_error(result.batches[-1].no_offer, result.batches[-1].units, 0.8)
    assert result.profit_per_unit > result.uniform_profit_per_unit / 2


def test_replay_rejects_offer_without_data():
    with pytest.raises(BadInput, match="no randomized unit on 'b'"):
        replay_rows({"offer": ["a"], "impressions": [100], "conversions": [1]})


def test_replay_outperforms_uniform_on_hillstrom():
    spec, data = (
        get_reference_path("specs/hillstrom.yaml"),
        get_reference_path("data/hillstrom.csv.gz"),
    )
    result = json.loads(run_cli("replay", spec, data, "--json").stdout)
    last = result["batches"][-1]
    assert result["rows"] == 64_000
    assert last["offers"]["Mens E-Mail"] > last["units"] / 2
    assert result["profit_per_unit"] > result["uniform_profit_per_unit"]


def sample_orders(rates, mean_amounts, unit_count):
    """Return uniformly assigned units. A third rate is that of units with no offer."""
    rng = np.random.default_rng(0)
    offer = rng.integers(len(rates), size=unit_count)
    converted = rng.random(unit_count) < np.take(rates, offer)
    return {
        "offer": pl.Series(["a", "b", None]).gather(offer),
        "probability": np.full(unit_count, 1 / len(rates)),
        "converted": converted,
        "value": converted * np.take(mean_amounts, offer) * rng.lognormal(-0.125, 0.5, unit_count),
    }


def test_replay_earns_margins_on_capped_amounts():
    rows = sample_orders((0.2, 0.3), (50, 50), 9000)
    rows["value"][np.flatnonzero(rows["converted"] & (rows["offer"] == "b").to_numpy())[0]] = 1e12
    offers = [{"name": "a", "margin": 0.5}, {"name": "b", "margin": 0.1}]
    result = replay_rows(rows, offers=offers, batches={"size": 2000, "count": 2})
    last = result.batches[-1]
    # Offer a earns 5 per unit, and b earns 1.5. The tolerances are about three standard errors.
    assert result.uniform_profit_per_unit == pytest.approx(3.25, rel=0.09)
    assert is_within_sampling_error(last.offers["a"], last.units, 0.9)
    assert last.profit / last.units == pytest.approx(0.9 * 5 + 0.1 * 1.5, rel=0.16)


def test_replay_credits_unprompted_orders_to_no_offer():
    rows = sample_orders((0.3, 0.3, 0.3), (50, 50, 50), 9000)
    result = replay_rows(rows, cost=8, batches={"size": 1200, "count": 2})
    last = result.batches[-1]
    # Every choice brings 15 per unit, and an offer costs 8.
    assert result.uniform_profit_per_unit == pytest.approx(7, abs=1)
    assert is_within_sampling_error(last.no_offer, last.units, 0.8 + 0.2 / 3)
    assert last.profit / last.units == pytest.approx(15 - 8 * 0.4 / 3, abs=2.4)


def test_replay_applies_guardrails():
    rows = {"offer": ["a", "b"], "impressions": [4000, 4000], "conversions": [400, 1200]}
    result = replay_rows(
        rows | {"unsubscribe": [40, 800]},
        guardrails=[{"goal": "unsubscribe", "max_increase": 0.01}],
        batches={"size": 1500, "count": 2},
    )
    assert result.batches[-1].offers == {"a": 1500, "b": 0}
