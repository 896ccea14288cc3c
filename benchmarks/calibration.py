"""Measure the error rates of the report's tests and intervals over complete adaptive campaigns.

    OPENBLAS_NUM_THREADS=1 python benchmarks/calibration.py --campaigns 4000 --processes 2

In every case the offers have the same mean outcome, so each true difference is 0. The output is
how often each 5% test rejected, and how often each 95% interval missed the true value.
"""

import argparse
import sys
from functools import partial
from itertools import batched, chain
from multiprocessing import get_context
from multiprocessing.pool import Pool
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.calibration import CASES, compute_error_rates, find_errors
from support.ledger_calibration import LEDGER_CASES, find_ledger_errors

CASE_NAMES = [*CASES, *LEDGER_CASES]
REPLICATIONS_PER_LEDGER = 250


def format_rate(cell: tuple[float, int] | None, campaign_count: int) -> str:
    """Format a (rate, sample size) `cell`, showing a size below 90% of `campaign_count`."""
    if not cell:
        return ""
    rate, sample_size = cell
    if sample_size < 0.9 * campaign_count:
        return f"{100 * rate:.1f} (of {sample_size:,})"
    return f"{100 * rate:.1f}"


def run_case(pool: Pool, name: str, seeds: list[int]) -> list[dict[str, bool | None]]:
    """Return the errors of one campaign of the case `name` for each of `seeds`."""
    if name in CASES:
        return pool.map(partial(find_errors, CASES[name]), seeds, 20)
    chunks = batched(seeds, REPLICATIONS_PER_LEDGER, strict=False)
    arguments = [(name, len(chunk), chunk[0]) for chunk in chunks]
    return list(chain.from_iterable(pool.starmap(find_ledger_errors, arguments, 1)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--campaigns", type=int, default=4000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--cases", nargs="+", default=CASE_NAMES, choices=CASE_NAMES)
    options = parser.parse_args()
    seeds = options.first_seed + np.arange(len(CASE_NAMES) * options.campaigns)
    with get_context("spawn").Pool(options.processes) as pool:
        rates_by_case = {
            name: compute_error_rates(run_case(pool, name, case_seeds.tolist()))
            for name, case_seeds in zip(CASE_NAMES, np.split(seeds, len(CASE_NAMES)), strict=True)
            if name in options.cases
        }
    print(f"| Error rate, in % | {' | '.join(rates_by_case)} |")
    print(f"|{' --- |' * (len(rates_by_case) + 1)}")
    names = dict.fromkeys(name for column in rates_by_case.values() for name in column)
    for name in sorted(names, key=lambda name: name.startswith("Naive")):
        texts = (
            format_rate(column.get(name), options.campaigns) for column in rates_by_case.values()
        )
        print(f"| {name} | {' | '.join(texts)} |")


if __name__ == "__main__":
    main()
