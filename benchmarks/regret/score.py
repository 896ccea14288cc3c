"""Compare the regret of leafwise and the baselines on the same markets and random draws.

    python benchmarks/regret/score.py --markets amounts --seeds 0:20 --results scores.json

The output is a Markdown table. `README.md` describes the markets, the learners and the scores.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from leafwise.core.persistence import write_atomically
from leafwise_learners import LeafwiseLearner, LeafwiseShopLearner
from library_baselines import LightGbmLearner, LinTsLearner, TreeBanditLearner, VowpalWabbitLearner
from markets import (
    GROUPS,
    REAL_MARKETS,
    SHOP_MARKETS,
    WEAR_OUT_MARKETS,
    build_market,
    create_generators,
)
from markets.wear_out import SCORED_BATCH_COUNT
from reference_baselines import LogisticLearner
from runner import Learner, compute_lost_share, compute_regret
from shop_baselines import HurdleLearner, MeanAmountLightGbmLearner, ProfitRegressionLearner

LEAFWISE_LEARNER_NAMES = ("bayes", "bayes_wait", "cart")
LEARNERS: dict[str, Callable[..., Learner]] = {
    "bayes": LeafwiseLearner,
    "cart": partial(LeafwiseLearner, model="cart"),
    "logistic_greedy": LogisticLearner,
    "lightgbm": LightGbmLearner,
    "mab_lints": LinTsLearner,
    "mab_tree": TreeBanditLearner,
    "vw_epsilon": VowpalWabbitLearner,
}
SHOP_LEARNERS: dict[str, Callable[..., Learner]] = {
    "bayes": LeafwiseShopLearner,
    "bayes_wait": partial(LeafwiseShopLearner, open_windows="wait"),
    "cart": partial(LeafwiseShopLearner, model="cart"),
    "hurdle": HurdleLearner,
    "lightgbm": MeanAmountLightGbmLearner,
    "mab_lints": partial(ProfitRegressionLearner, LinTsLearner),
    "vw_epsilon": partial(ProfitRegressionLearner, VowpalWabbitLearner),
}


def get_learners(market_name: str) -> dict[str, Callable[..., Learner]]:
    return SHOP_LEARNERS if market_name in SHOP_MARKETS else LEARNERS


def compute_score(name: str, market_name: str, seed: int, data_directory: Path) -> float:
    """Run the learner `name` for one campaign, and return its loss by the market's metric."""
    market = build_market(market_name, seed, data_directory)
    traffic_rng, learner_rng = create_generators(market_name, seed)
    learner = get_learners(market_name)[name](market, learner_rng)
    if market_name in WEAR_OUT_MARKETS:
        return compute_lost_share(market, learner, traffic_rng, SCORED_BATCH_COUNT)
    return compute_regret(market, learner, traffic_rng)


class ResultsFile:
    """An optional JSON file of scores, by `learner/market/seed`."""

    def __init__(self, path: Path | None) -> None:
        self._path = path

    def read_scores(self) -> dict[str, float]:
        return json.loads(self._path.read_text()) if self._path and self._path.exists() else {}

    def save_score(self, key: str, score: float) -> None:
        """Add `score` to those in the file, to which another run may have added."""
        if self._path:
            with write_atomically(self._path) as temporary_path:
                temporary_path.write_text(json.dumps(self.read_scores() | {key: score}, indent=0))


def compute_geometric_mean(means: np.ndarray) -> np.ndarray:
    return np.exp(np.log(means).mean(axis=-1))


def print_ratios(
    bayes_regrets: np.ndarray, baselines: dict[str, np.ndarray], markets: list[str]
) -> None:
    """Print regret ratios, with 95% intervals from a bootstrap over each market's seeds.

    Each regret array has shape (markets, seeds).
    """
    resampled_seeds = np.random.default_rng(0).integers(
        bayes_regrets.shape[1], size=(2000, *bayes_regrets.shape)
    )

    def format_ratio(baseline_regrets: np.ndarray) -> str:
        numerator, denominator = (
            np.take_along_axis(regrets[None], resampled_seeds, axis=2).mean(axis=2)
            for regrets in (bayes_regrets, baseline_regrets)
        )
        low, high = np.quantile(compute_geometric_mean(numerator / denominator), [0.025, 0.975])
        estimate = compute_geometric_mean(
            bayes_regrets.mean(axis=1) / baseline_regrets.mean(axis=1)
        )
        return f"{estimate:.2f} ({low:.2f} to {high:.2f})"

    print()
    for name, baseline_regrets in baselines.items():
        print(f"bayes over {name}: {format_ratio(baseline_regrets)}")
    best_name = min(baselines, key=lambda name: np.log(baselines[name].mean(axis=1)).sum())
    print(f"bayes over the best single baseline, {best_name}: {format_ratio(baselines[best_name])}")
    ratios_to_best = bayes_regrets.mean(axis=1) / np.min(
        [regrets.mean(axis=1) for regrets in baselines.values()], axis=0
    )
    labels = (
        f"{market_name} {value:.2f}"
        for market_name, value in zip(markets, ratios_to_best, strict=True)
    )
    print(f"bayes over each market's best baseline: {', '.join(labels)}")


def parse_options() -> argparse.Namespace:
    """Parse the command line, and expand `markets` and `learners` to lists of names."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--markets",
        nargs="+",
        default=["standard"],
        choices=[*GROUPS, *(name for names in GROUPS.values() for name in names)],
        metavar="NAME",
        help=f"markets, or the groups {', '.join(GROUPS)}",
    )
    parser.add_argument("--learners", nargs="+", help="by default, bayes and all baselines")
    parser.add_argument("--seeds", default="0:20", help="start:stop, with stop excluded")
    parser.add_argument("--data-directory", type=Path, help="has the files of the real markets")
    parser.add_argument("--results", type=Path, help="a JSON file that keeps each seed's score")
    parser.add_argument(
        "--rerun", nargs="+", default=[], metavar="LEARNER", help="replace their kept scores"
    )
    options = parser.parse_args()
    options.markets = [market for name in options.markets for market in GROUPS.get(name, [name])]
    if REAL_MARKETS.keys() & options.markets and not options.data_directory:
        parser.error("the real markets need --data-directory; see benchmarks/regret/README.md")
    supported_names = [
        name
        for name in get_learners(options.markets[0])
        if all(name in get_learners(market_name) for market_name in options.markets)
    ]
    baseline_names = [name for name in supported_names if name not in LEAFWISE_LEARNER_NAMES]
    options.learners = options.learners or ["bayes", *baseline_names]
    if not set(options.learners) <= set(supported_names):
        parser.error(f"--learners: these markets support only {', '.join(supported_names)}")
    return options


def main() -> None:
    options = parse_options()
    markets, seeds = options.markets, range(*map(int, options.seeds.split(":")))
    results = ResultsFile(options.results)
    kept_scores = results.read_scores()

    def get_score(name: str, market_name: str, seed: int) -> float:
        key = f"{name}/{market_name}/{seed}"
        if key not in kept_scores or name in options.rerun:
            kept_scores[key] = compute_score(name, market_name, seed, options.data_directory)
            results.save_score(key, kept_scores[key])
        return kept_scores[key]

    print(f"| learner | {' | '.join(markets)} | geometric mean |\n|{'---|' * (len(markets) + 2)}")
    regrets = {}
    for name in options.learners:
        regrets[name] = np.array(
            [[get_score(name, market_name, seed) for seed in seeds] for market_name in markets]
        )
        means = regrets[name].mean(axis=1)
        cells = " | ".join(f"{mean:.3f}" for mean in (*means, compute_geometric_mean(means)))
        print(f"| {name} | {cells} |", flush=True)
    baselines = {
        name: values for name, values in regrets.items() if name not in LEAFWISE_LEARNER_NAMES
    }
    if baselines and "bayes" in regrets:
        print_ratios(regrets["bayes"], baselines, markets)


if __name__ == "__main__":
    main()
