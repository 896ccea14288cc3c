"""Simulate a customer list, or the customers' responses to a mailing.

python simulate_responses.py > LIST.csv                  a customer list
python simulate_responses.py MAILING.csv > RESULTS.csv   the mailing, with a `converted` column

Recent customers often order unprompted, and mail changes little. It wins back frequent customers
who have been away for a year or more.
"""

import sys

import numpy as np
import polars as pl

if len(sys.argv) == 1:
    rng, customer_count = np.random.default_rng(0), 20_000
    covariates = {
        "months_away": rng.integers(1, 37, customer_count),
        "orders": rng.integers(1, 11, customer_count),
    }
    rows = pl.DataFrame(
        {"customer": [f"{index:06}" for index in range(customer_count)], **covariates}
    )
else:
    rows = pl.read_csv(sys.argv[1], schema_overrides={"customer": pl.String})
    months_away, orders = pl.col("months_away"), pl.col("orders")
    unprompted_rate = 0.2 * (-months_away / 8).exp()
    letter_lift = pl.when(months_away >= 12).then(0.008 * orders).otherwise(0.002)
    lift = pl.when(offer="catalogue").then(1.4 * letter_lift).when(offer="letter").then(letter_lift)
    uniform_draws = np.random.default_rng(rows["batch"][0] + 1).random(len(rows))
    rows = rows.with_columns(
        converted=(unprompted_rate + lift.otherwise(0) > uniform_draws).cast(pl.Int8)
    )
print(rows.write_csv(), end="")
