"""`assign` over several rounds, for customers who also order unprompted."""

import numpy as np
import polars as pl
import pytest

import leafwise
from leafwise.files.customer_list import CustomerList
from leafwise.files.file_series import read_file_series
from leafwise.offline.mailing import assign_next_batch
from leafwise.offline.workflows import analyze_files

CUSTOMER_COUNT = 20_000
ORDER_VALUE = 40
COST_BY_OFFER = {"letter": 0.7, "catalogue": 1.6}
CONTROL = {"name": "nothing", "value": ORDER_VALUE, "cost": 0, "control": True}

UNPROMPTED_RATE = 0.05 * (-pl.col("months_away") / 14).exp() * (1 + pl.col("orders") / 8)
# Those who order most without mail look best, and mail pays only for the frequent customers.
LIFT = pl.when(pl.col("orders") > 7).then(0.05).otherwise(0.002)


class MailingCampaign:
    """The tutorial's list and spec. Each round's results go to a file in `directory`."""

    def __init__(self, directory, extra_offers=(), unprompted_rate=UNPROMPTED_RATE, lift=LIFT):
        offers = [
            {"name": name, "value": ORDER_VALUE, "cost": cost}
            for name, cost in COST_BY_OFFER.items()
        ]
        covariates = [{"name": name, "type": "number"} for name in ("months_away", "orders")]
        self.experiment = leafwise.Experiment.from_dict(
            {"name": "win-back", "goal": "order", "covariates": covariates}
            | {"offers": [*offers, *extra_offers]}
        )
        self.result_paths = []
        self._directory = directory
        self._lift = pl.when(pl.col("offer").is_in(COST_BY_OFFER)).then(lift).otherwise(0)
        self._rate = unprompted_rate + self._lift
        self._rng = np.random.default_rng(0)
        pl.DataFrame(
            {
                "unit_id": range(CUSTOMER_COUNT),
                "months_away": self._rng.integers(1, 37, CUSTOMER_COUNT),
                "orders": self._rng.integers(1, 11, CUSTOMER_COUNT),
            }
        ).write_csv(directory / "list.csv")
        self._customers = CustomerList.from_file(self.experiment, directory / "list.csv")

    def read_history(self):
        return read_file_series(self.experiment, self.result_paths)

    def run_round(self, budget):
        """Return the summary of `assign`, and its rows with their outcomes."""
        path = self._directory / f"round-{len(self.result_paths)}.csv"
        result = assign_next_batch(
            self.experiment, self.read_history(), self._customers, budget, path
        )
        rows = pl.read_csv(path, infer_schema_length=None)
        rows = rows.with_columns(converted=self._rate > self._rng.random(CUSTOMER_COUNT))
        rows.write_csv(path)
        self.result_paths.append(path)
        return result, rows

    def compute_true_gain(self, rows):
        costs = pl.col("offer").replace_strict(COST_BY_OFFER, default=0.0)
        return rows.select((ORDER_VALUE * self._lift - costs).sum()).item()


@pytest.mark.parametrize(
    ("extra_offers", "baseline", "phrase"),
    [([], "(no offer)", "no offer"), ([CONTROL], "nothing", "'nothing'")],
    ids=["no_offer", "control"],
)
def test_expected_profit_is_gain_over_baseline(tmp_path, extra_offers, baseline, phrase):
    campaign = MailingCampaign(tmp_path, extra_offers)
    _, first_rows = campaign.run_round(15_000)
    all_rows = [first_rows]
    for _ in range(2):
        result, rows = campaign.run_round(6000)
        all_rows.append(rows)
        # The lift of 6,000 customers rests on two groups of 2,000: a standard error of 1,700.
        assert result.expected_profit == pytest.approx(campaign.compute_true_gain(rows), abs=3500)
        assert rows["expected_profit"].sum() == pytest.approx(result.expected_profit, abs=0.1)
        assert result.baseline == baseline
        assert f"against giving everyone {phrase}." in result.describe_profit()
    assert campaign.compute_true_gain(rows) > 4000  # of about 7,000 for the best assignment

    history = campaign.read_history()
    order_count = sum(rows["converted"].sum() for rows in all_rows)
    assert sum(file.trials.conversions.sum() for file in history) == order_count
    report, _ = analyze_files(campaign.experiment, history, randomized=False, final=True)
    true_total = sum(map(campaign.compute_true_gain, all_rows))
    assert report.incremental_profit.low < true_total < report.incremental_profit.high


@pytest.mark.parametrize("extra_offers", [[], [CONTROL]], ids=["no_offer", "control"])
def test_mailing_that_does_not_pay_shows_a_loss(tmp_path, extra_offers):
    campaign = MailingCampaign(tmp_path, extra_offers, lift=0.1 * UNPROMPTED_RATE)
    campaign.run_round(15_000)
    result, rows = campaign.run_round(6000)
    true_gain = campaign.compute_true_gain(rows)
    assert -1500 < true_gain < 0  # the exploration sample alone costs 1,200
    assert result.expected_profit == pytest.approx(true_gain, abs=700)


def test_unlogged_unprompted_orders_give_no_expected_profit(tmp_path):
    campaign = MailingCampaign(tmp_path)
    _, rows = campaign.run_round(15_000)
    rows.drop("probability", "randomized").write_csv(campaign.result_paths[0])
    order_count = rows.filter(pl.col("offer").is_null())["converted"].sum()

    result, rows = campaign.run_round(6000)
    assert (result.expected_profit, result.baseline) == (None, None)
    assert rows["expected_profit"].is_null().all()
    assert f"{order_count} conversions without an offer" in result.describe_profit()
    assert "earns" not in result.describe_profit()


@pytest.mark.parametrize(("first_budget", "baseline"), [(15_000, "(no offer)"), (None, None)])
def test_baseline_of_zero_needs_unmailed_customers(tmp_path, first_budget, baseline):
    campaign = MailingCampaign(tmp_path, unprompted_rate=0)
    campaign.run_round(first_budget)
    result, rows = campaign.run_round(6000)
    assert result.baseline == baseline
    assert ("not measured" in result.describe_profit()) == (baseline is None)
    assert result.expected_profit == pytest.approx(campaign.compute_true_gain(rows), abs=2500)
