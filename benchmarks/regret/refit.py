"""Time a refit of `model: bayes`, in CPU seconds on one thread.

The first table compares it with LightGBM. The second adds amounts and delays to the same units.

OPENBLAS_NUM_THREADS=1 POLARS_MAX_THREADS=1 python benchmarks/regret/refit.py
"""

import argparse
import time
from dataclasses import replace
from functools import partial

import numpy as np

import leafwise
from leafwise.data.window_fractions import round_window_fractions
from leafwise.models import fit_model
from leafwise_learners import add_time_columns, build_frame, to_datetime
from library_baselines import LightGbmLearner
from markets.shops import WINDOW_DAYS, ShopMarket, add_amounts_and_delays
from markets.standard import OFFER_VALUES, sample_baseline
from markets.synthetic_market import (
    DEFAULT_COVARIATES,
    CovariateDistribution,
    EffectGenerator,
    SyntheticMarket,
)
from runner import TrialLog


def measure_cpu_seconds(function, *arguments) -> float:
    durations = []
    for _ in range(3):
        start_time = time.process_time()
        function(*arguments)
        durations.append(time.process_time() - start_time)
    return float(np.median(durations))


def sample_log(
    market: SyntheticMarket, row_count: int, batch_count: int, rng: np.random.Generator
) -> TrialLog:
    """Return uniformly assigned units, with all their eventual conversions."""
    contexts = market.sample_contexts(row_count, rng)
    offer, batch = rng.integers(3, size=row_count), rng.integers(batch_count, size=row_count)
    converted = rng.random(row_count) < market.compute_rates(contexts)[np.arange(row_count), offer]
    return TrialLog(
        covariates=np.asfortranarray(contexts),
        offer=offer,
        batch=batch,
        randomized=np.ones(row_count, bool),
        probability=np.full(row_count, 1 / 3),
        units=np.ones(row_count),
        conversions=converted.astype(np.float64),
        **market.sample_outcomes(contexts, offer, converted, batch, rng),
    )


def print_baseline_table(
    market: SyntheticMarket, rng: np.random.Generator, row_counts: list[int]
) -> None:
    print("| Rows | LightGBM | The model | `leafwise.fit`, from a frame |")
    for row_count in row_counts:
        log = sample_log(market, row_count, 4, rng)
        frame = build_frame(market, log).drop("probability")
        durations = (
            measure_cpu_seconds(LightGbmLearner(market, rng).fit, log),
            measure_cpu_seconds(fit_model, market.experiment, log),
            measure_cpu_seconds(leafwise.fit, market.experiment, frame),
        )
        cells = " | ".join(f"{duration:.2f}" for duration in durations)
        print(f"| {row_count:,} | {cells} |", flush=True)


def print_amounts_and_delays_table(
    market: SyntheticMarket, rng: np.random.Generator, row_counts: list[int]
) -> None:
    shop, day_count = add_amounts_and_delays(ShopMarket.from_market(market), rng), 11
    plain_experiment = replace(market, batch_count=shop.batch_count).experiment
    fit_as_of = partial(leafwise.fit, as_of=to_datetime(day_count))
    print("| Rows | Timed | Without | With amounts and delays | Ratio |")
    for row_count in row_counts:
        log = sample_log(shop, row_count, day_count, rng).hide_future_conversions(day_count)
        plain_log = replace(log, value=np.zeros(row_count), valued_conversions=np.zeros(row_count))
        ages = (day_count - log.decided_at) / WINDOW_DAYS
        timed_log = replace(
            log,
            age=np.where(ages < 1, round_window_fractions(ages), 1.0),
            delay=round_window_fractions((log.converted_at - log.decided_at) / WINDOW_DAYS),
        )
        frame = build_frame(market, log)
        timed_frame = add_time_columns(frame, log).with_columns(value=log.value)
        durations = {
            "The model": (
                measure_cpu_seconds(fit_model, plain_experiment, plain_log),
                measure_cpu_seconds(fit_model, shop.experiment, timed_log),
            ),
            "`leafwise.fit`, from a frame": (
                measure_cpu_seconds(leafwise.fit, plain_experiment, frame),
                measure_cpu_seconds(fit_as_of, shop.experiment, timed_frame),
            ),
        }
        for label, (plain, timed) in durations.items():
            cells = f"{plain:.2f} | {timed:.2f} | {timed / plain:.2f}"
            print(f"| {row_count:,} | {label} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", nargs="+", type=int, default=[40_000, 400_000, 4_000_000])
    row_counts = parser.parse_args().rows
    rng = np.random.default_rng(7)
    covariates = (
        *DEFAULT_COVARIATES,
        CovariateDistribution("score"),
        CovariateDistribution("plan", ("free", "basic", "plus")),
    )
    market = SyntheticMarket(
        covariates,
        OFFER_VALUES,
        sample_baseline(rng),
        EffectGenerator(rng, 3, covariates).sample_mixed_terms(),
    )
    print_baseline_table(market, rng, row_counts)
    print()
    print_amounts_and_delays_table(market, rng, row_counts)


if __name__ == "__main__":
    main()
