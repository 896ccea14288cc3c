"""The report and the shares under `objective: best_offer`, through the library's API."""

import numpy as np
import polars as pl
import pytest

import leafwise
from leafwise import BadInput, Experiment
from leafwise.design import DESIGNS


def make_experiment(offers=4, **fields):
    if isinstance(offers, int):
        offers = [f"o{index}" for index in range(offers)]
    base_fields = {"name": "n", "goal": "g", "objective": "best_offer", "offers": offers}
    return Experiment.from_dict(base_fields | {"batches": {"size": 4000, "count": 5}} | fields)


def make_history(units, conversions):
    """Build a history from arrays indexed by (batch, offer)."""
    units, conversions = np.atleast_2d(units), np.atleast_2d(conversions)
    batch, offer = np.nonzero(units)
    return pl.DataFrame(
        {
            "batch": batch,
            "offer": [f"o{index}" for index in offer],
            "impressions": units[batch, offer],
            "conversions": conversions[batch, offer],
        }
    )


def compute_next_shares(experiment, frame):
    return leafwise.fit(experiment, frame).compute_segment_probabilities()[0, :-1]


def run_campaign(experiment, rates, rng, rate_multipliers=(1,) * 5):
    units, conversions = [], []
    shares = experiment.exploration_shares
    for size, multiplier in zip(
        experiment.batches.list_batch_sizes(), rate_multipliers, strict=False
    ):
        if units:
            shares = compute_next_shares(experiment, make_history(units, conversions))
        units.append(rng.multinomial(size, np.array(shares) * (1 - 1e-12)))
        conversions.append(rng.binomial(units[-1], np.array(rates) * multiplier))
    return leafwise.analyze(experiment, make_history(units, conversions), randomized=True)


@pytest.mark.parametrize("factor", [0.2, 5])
def test_base_rate_shift_does_not_bias_ranking(factor):
    rates = np.array([0.030, 0.025, 0.020, 0.028])
    units = np.array([[20_000] * 4, [2_000, 60_000, 18_000, 0], [30_000, 5_000, 0, 45_000]])
    steady = leafwise.analyze(make_experiment(), make_history(units, units * rates))
    shifted = leafwise.analyze(
        make_experiment(), make_history(units, units * rates * [[1], [factor], [1]])
    )
    assert steady.pick == shifted.pick == "o0"
    for report in (steady, shifted):
        means = np.array([offer.mean for offer in report.offers])
        assert means / means[0] == pytest.approx(rates / rates[0], rel=0.04)


def test_value_outcome_ranks_by_amount_despite_batch_shift():
    rng = np.random.default_rng(0)
    offer = np.concatenate([rng.integers(3, size=6000), rng.choice(3, 6000, p=[0.8, 0.1, 0.1])])
    batch = np.repeat([0, 1], 6000)
    converted = rng.random(12_000) < np.array([0.5, 0.5, 0.4])[offer]
    amount = rng.exponential(np.array([10, 12, 25])[offer] + 20 * batch) * converted
    columns = {"batch": batch, "converted": converted, "value": amount}
    frame = pl.DataFrame(columns | {"offer": [f"o{index}" for index in offer]})
    report = leafwise.analyze(make_experiment(3, outcome="value"), frame, randomized=True)
    assert report.pick == "o2"
    assert all(effect.low > 0 for effect in report.revenue_effects)
    assert leafwise.analyze(make_experiment(3, outcome="conversion"), frame).pick != "o2"


def test_selected_offer_maximizes_profit():
    offers = [{"name": "o0", "value": 10}, {"name": "o1", "value": 30}]
    offers += [{"name": "o2", "value": 30, "cost": 0.5}]
    report = leafwise.analyze(
        make_experiment(offers), make_history([50_000] * 3, [2_500, 1_000, 1_500])
    )
    assert report.pick == "o1"
    assert [offer.mean for offer in report.offers] == pytest.approx([0.5, 0.6, 0.4], abs=0.01)


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("conversions", [[0, 0, 0, 0], [0, 0, 2, 0], [5, 900, 0, 3], [1000] * 4])
def test_extreme_counts_give_valid_posteriors_and_shares(design, conversions):
    frame = make_history([1000] * 4, conversions)
    report = leafwise.analyze(make_experiment(design=design), frame, randomized=True)
    probabilities = [offer.probability_best for offer in report.offers]
    assert all(offer.sd > 0 and 0 < offer.mean < 1 for offer in report.offers)
    assert compute_next_shares(make_experiment(design=design), frame).sum() == pytest.approx(1)
    if len(set(conversions)) == 1:
        assert probabilities == pytest.approx([0.25] * 4)
    elif max(conversions) == 2:
        assert report.pick == "o2"
        assert 0.25 < max(probabilities) < 0.7
    else:
        assert (report.pick, max(probabilities)) == ("o1", pytest.approx(1))
        assert all(effect.significant and effect.low > 0.8 for effect in report.effects)


def test_next_shares_include_comparator():
    units = np.array([[900_000, 300, 900_000]])
    shares = compute_next_shares(
        make_experiment(3), make_history(units, units * [0.03, 0.03, 0.01])
    )
    assert shares == pytest.approx([0.5, 0.5, 0], abs=0.05)


def test_prior_shrinks_means_unless_data_conflict():
    def compute_range_ratio(conversions, sd):
        """Return the range of the posterior means over the range of the observed rates."""
        report = leafwise.analyze(
            make_experiment(prior={"mean": 0.025, "sd": sd}), make_history([1000] * 4, conversions)
        )
        return np.ptp([offer.mean for offer in report.offers]) / np.ptp(conversions) * 1000

    assert compute_range_ratio([20, 23, 27, 30], 0.0005) < 0.05
    assert compute_range_ratio([20, 23, 27, 30], 0.05) > 0.9
    assert compute_range_ratio([2, 20, 30, 90], 0.002) > 0.8


def test_prior_does_not_inflate_high_value_offer_rate():
    offers = [{"name": "o0", "value": 5}, {"name": "o1", "value": 50}]
    experiment = make_experiment(offers, prior={"mean": 0.0131, "sd": 0.003})
    assert leafwise.analyze(experiment, make_history([1000, 1000], [50, 1])).pick == "o0"


def test_rare_large_amounts_are_not_discarded():
    amounts = np.zeros((3, 3000))
    amounts[:2, :600], amounts[2, :9] = 10, 2000
    columns = {"offer": np.repeat(["o0", "o1", "o2"], 3000), "value": amounts.ravel()}
    frame = pl.DataFrame(columns | {"converted": amounts.ravel() > 0})
    report = leafwise.analyze(make_experiment(3, outcome="value", cost=1), frame, randomized=True)
    assert (report.pick, report.offers[2].mean) == ("o2", pytest.approx(5, rel=0.25))
    assert report.profit_effects[0].difference == pytest.approx(4)


def test_empty_history_gives_no_selection_and_uniform_plan():
    report = leafwise.analyze(make_experiment(), pl.DataFrame())
    assert (report.pick, report.expected_loss, report.effects) == (None, None, [])
    assert report.reason
    assert [
        row.units for row in leafwise.plan(make_experiment(), pl.DataFrame(), size=400).rows
    ] == [100] * 4


def test_selected_offer_intervals_cover_null_under_drift():
    experiment = make_experiment(8)
    rng = np.random.default_rng(3)
    run_count = 120
    reports = [
        run_campaign(experiment, [0.05] * 8, rng, (1, 2, 0.5, 1.5, 1)) for _ in range(run_count)
    ]
    effects = [effect for report in reports for effect in report.effects]
    assert all(effect.offer == report.pick for report in reports for effect in report.effects)
    assert np.mean([effect.low <= 0 <= effect.high for effect in effects]) >= 0.95
    assert (
        np.mean([any(effect.significant for effect in report.effects) for report in reports])
        <= 0.05
    )
    assert all(check.ok for check in reports[0].checks)


def test_probability_best_is_calibrated():
    experiment = make_experiment(12)
    rng = np.random.default_rng(4)
    run_count = 150
    true_rates = 0.03 * np.exp(rng.normal(0, 0.3, (run_count, 12)))
    reports = [run_campaign(experiment, rates, rng) for rates in true_rates]
    selected_offers = [experiment.get_offer_index(report.pick) for report in reports]
    mean_probability = np.mean(
        [
            report.offers[index].probability_best
            for report, index in zip(reports, selected_offers, strict=True)
        ]
    )
    assert (
        abs(np.mean(true_rates.argmax(axis=1) == selected_offers) - mean_probability)
        < 3 * 0.5 / run_count**0.5
    )


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"offers": 1}, "2 to 1,000 offers"),
        ({"offers": 1001}, "2 to 1,000 offers"),
        ({"batches": {"size": 10}}, "batches.count"),
        ({"prior": {"mean": float("nan"), "sd": 1}}, "prior.mean"),
        ({"prior": {"mean": 30, "sd": 5}}, "outcome: value"),
        ({"spread": 0.5}, "objective: profit"),
        ({"objective": "profit", "design": "dts"}, "objective: best_offer"),
        ({"design": "policy_gradient", "network": "/etc/passwd"}, "JSON here"),
    ],
)
def test_invalid_spec_error_names_field(fields, expected_message):
    with pytest.raises(BadInput, match=expected_message):
        make_experiment(**fields)


def test_spec_infers_batch_count_and_defaults_gamma_to_zero():
    experiment = make_experiment(batches={"size": [100, 200, 700]})
    assert (experiment.batches.count, experiment.gamma, make_experiment(gamma=0.1).gamma) == (
        3,
        0,
        0.1,
    )
