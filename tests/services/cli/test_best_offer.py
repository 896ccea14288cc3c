import json

import numpy as np
import polars as pl
import pytest

from leafwise import Experiment, design
from leafwise.design import training
from leafwise.files.past_experiments import read_past_experiments
from leafwise.simulation.design_comparison import GumbelSimulator
from support.paths import get_reference_path
from support.processes import run_cli

SPEC_PREFIX = (
    "{name: n, goal: g, objective: best_offer, offers: [a, b, c, d], batches: {size: 900, count: 6}"
)


def make_past_experiments(relative_sd):
    rng = np.random.default_rng(0)
    rates = 0.02 * np.exp(rng.normal(0, 0.5, (400, 1))) * (1 + rng.normal(0, relative_sd, (400, 4)))
    clicks = rng.binomial(5000, rates.clip(0)).ravel()
    return pl.DataFrame({"Test": np.repeat(range(400), 4), "Impressions": 5000, "Clicks": clicks})


@pytest.mark.parametrize("relative_sd", [0.1, 0.25])
def test_prior_recovers_within_experiment_sd(tmp_path, relative_sd):
    make_past_experiments(relative_sd).write_csv(tmp_path / "past.csv")
    block = run_cli("prior", tmp_path / "past.csv").stdout
    spec = "name: n\ngoal: g\nobjective: best_offer\noffers: [a, b]\nbatches: {count: 3}\n"
    prior = Experiment.parse((spec + block).encode()).prior
    assert prior.mean == pytest.approx(0.02, rel=0.1)
    assert prior.sd / prior.mean == pytest.approx(relative_sd, rel=0.15)


def test_prior_fits_per_unit_values(tmp_path):
    rng = np.random.default_rng(1)
    arm = rng.integers(200, size=40_000)
    amounts = rng.normal(rng.normal(50, 2, 200)[arm] + 10 * (arm // 5 % 2), 10)
    rows = {"experiment": arm // 5, "variant": arm % 5, "converted": "yes", "paid": amounts}
    pl.DataFrame(rows).write_csv(tmp_path / "past.csv")
    result = json.loads(run_cli("prior", tmp_path / "past.csv", "--value", "paid", "--json").stdout)
    assert (result["outcome"], result["prior"]["sd"]) == ("value", pytest.approx(2, rel=0.2))


def test_prior_caps_amounts_within_each_experiment(tmp_path):
    rng = np.random.default_rng(2)
    arm = rng.integers(40, size=20_000)
    # The last experiment sells a product at 100 times the price.
    amounts = rng.lognormal(4, 0.5, len(arm)) * np.where(arm >= 36, 100, 1)
    rows = {"experiment": arm // 4, "variant": arm % 4, "converted": "yes"}

    def fit_amounts(column, value_cap=None):
        pl.DataFrame(rows | {"paid": column}).write_csv(tmp_path / "past.csv")
        return read_past_experiments(tmp_path / "past.csv", {"value": "paid"}, value_cap).moments

    true_means = fit_amounts(amounts, "none").mean
    amounts[0] = 1e12
    assert fit_amounts(amounts).mean == pytest.approx(true_means, rel=0.02)
    assert fit_amounts(amounts, "none").mean.max() > 1e9


def test_prior_fits_upworthy_archive():
    process = run_cli("prior", get_reference_path("data/upworthy_exploratory.csv.gz"), "--json")
    prior = json.loads(process.stdout)["prior"]
    assert 0.01 < prior["mean"] < 0.016
    assert 0.15 < prior["sd"] / prior["mean"] < 0.35


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("test,impressions,clicks\n1,100,5\n2,100,7\n", "two offers"),
        ("test,impressions,clicks\n", "two offers"),
        ("test,impressions,likes\n1,100,5\n", "--conversions"),
        ("test,impressions,clicks\n1,100,500\n", "line 2"),
    ],
)
def test_prior_rejects_invalid_file(tmp_path, text, message):
    (tmp_path / "past.csv").write_text(text)
    process = run_cli("prior", tmp_path / "past.csv")
    assert process.returncode == 2, process.stderr
    assert message in process.stderr


def test_simulate_plots_regret_by_batch_count(tmp_path):
    (tmp_path / "spec.yaml").write_text(SPEC_PREFIX + "}")
    flags = ["--rates", "2%,3%,4%,2%", "--runs", 20, "--plot", tmp_path / "regret.svg", "--json"]
    [comparison] = json.loads(run_cli("simulate", tmp_path / "spec.yaml", *flags).stdout)["markets"]
    assert comparison["batches"] == [1, 2, 5, 6]
    assert [entry["name"] for entry in comparison["designs"]] == list(design.DESIGNS)
    assert all(
        entry["regret"][-1]["mean"] < entry["regret"][0]["mean"] for entry in comparison["designs"]
    )
    assert "q_myopic" in (tmp_path / "regret.svg").read_text()


def test_trained_network_outperforms_uniform():
    problem_sampler = training.build_problem_sampler(
        np.ones(20), np.full(20, 0.1), np.ones(20), np.full(5, 200.0)
    )
    simulator = GumbelSimulator(
        20,
        network=design.Network.from_layers(
            training.train_network(problem_sampler, 150), batch_count=4
        ),
    )
    trained_regrets, uniform_regrets = (
        np.array(
            [
                simulator.simulate_regret(name, [200] * 8, np.random.default_rng(seed))
                for seed in range(500)
            ]
        )
        for name in ("policy_gradient", "uniform")
    )
    assert (uniform_regrets - trained_regrets).mean() > 3 * (
        uniform_regrets - trained_regrets
    ).std() / 500**0.5


def test_train_writes_loadable_network(tmp_path):
    spec = SPEC_PREFIX + ", design: policy_gradient, prior: {mean: 0.03, sd: 0.01}"
    (tmp_path / "spec.yaml").write_text(spec + "}")
    flags = ["--out", tmp_path / "net.json", "--steps", 5, "--batches", 3]
    assert run_cli("train", tmp_path / "spec.yaml", *flags).returncode == 0
    (tmp_path / "spec.yaml").write_text(spec + ", network: net.json}")
    network = Experiment.load(tmp_path / "spec.yaml").network
    assert network.weights != design.Network.load_builtin().weights

    def compute_shares(budget):  # PG-3 has a horizon of three batches
        return design.policy_gradient([0, 0.1, 0.3], 0.2, 1, budget, 10, network=network).tolist()

    assert compute_shares(20) != compute_shares(30) == compute_shares(500)


def test_replay_uses_conversion_values(tmp_path):
    (tmp_path / "spec.yaml").write_text(SPEC_PREFIX.replace(", c, d", "") + ", outcome: value}")
    rows = {"offer": ["a", "a", "b", "b"] * 2000, "converted": [1, 0] * 4000}
    pl.DataFrame(rows | {"value": [10, 0, 100, 0] * 2000}).write_csv(tmp_path / "past.csv")
    process = run_cli("replay", tmp_path / "spec.yaml", tmp_path / "past.csv", "--json")
    result = json.loads(process.stdout)
    assert result["uniform_profit_per_unit"] == pytest.approx(27.5)
    served_counts = [sum(batch["offers"][name] for batch in result["batches"]) for name in "ab"]
    assert result["profit_per_unit"] == pytest.approx(
        np.average([5, 50], weights=served_counts), rel=0.1
    )
    assert result["notes"][-1].startswith("The file ran out")
