"""Markets whose contexts and rates come from real randomized experiments.

An offer's true rate is the mean of a logistic regression and a random forest, fitted to the whole
experiment, so some of its sampling noise becomes small true effects. The offers are priced to earn
about the same on average, so that segments decide the regret.

The data sets are public, and are not included. `benchmarks/regret/README.md` lists their sources.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl

from leafwise.core.arrays import FloatArray, IntArray
from markets.synthetic_market import CovariateDistribution, SyntheticMarket

_MAX_POOL_SIZE = 20_000


@dataclass(frozen=True)
class Dataset:
    frame: pl.DataFrame  # has the columns `offer` and `outcome`
    numeric_columns: Sequence[str]
    categorical_columns: Sequence[str]
    batch_size: int


DatasetLoader = Callable[[Path], Dataset]


@dataclass(frozen=True, kw_only=True)
class PoolMarket(SyntheticMarket):
    """A market that samples from a pool of contexts. A learner must not read the pool."""

    pool_contexts: FloatArray
    rates_by_context: dict[bytes, FloatArray]

    def sample_contexts(self, size: int, rng: np.random.Generator) -> FloatArray:
        return self.pool_contexts[rng.integers(len(self.pool_contexts), size=size)]

    def compute_rates(self, contexts: FloatArray, batch: int = 0) -> FloatArray:
        return np.array([self.rates_by_context[context.tobytes()] for context in contexts])


def load_hillstrom(data_directory: Path) -> Dataset:
    """Load an e-mail test. The offers are two e-mails and none, and the goal is a visit."""
    frame = pl.read_csv(_find_file(data_directory, "hillstrom.csv"), infer_schema_length=None)
    frame = frame.with_columns(offer="segment", outcome="visit")
    categorical_columns = ("mens", "womens", "newbie", "zip_code", "channel")
    return Dataset(frame, ("recency", "history"), categorical_columns, 5000)


def load_loans(data_directory: Path) -> Dataset:
    """Load loan mailers with a random interest rate, whose terciles are the offers."""
    path = _find_file(data_directory, "loan_mailers.tab")
    frame = pl.read_csv(path, separator="\t", infer_schema_length=None)
    frame = frame.filter(pl.col("risk") == "HIGH", pl.col("wave") > 1)
    interest_rates = frame["offer4"].to_numpy()
    terciles = np.quantile(interest_rates, [1 / 3, 2 / 3]).searchsorted(interest_rates)
    frame = frame.with_columns(offer=terciles, outcome="applied").drop_nulls("trcount")
    return Dataset(frame, ("dormancy", "trcount"), ("female", "edhi"), 6000)


def load_bonus(data_directory: Path) -> Dataset:
    """Load a test of reemployment bonuses. The goal is to leave unemployment within 10 weeks."""
    frame = pl.from_numpy(np.genfromtxt(_find_file(data_directory, "penn_bonus.dat"), names=True))
    frame = frame.with_columns(offer="tg", outcome=pl.col("inuidur1") <= 10)
    categorical_columns = (
        *("female", "black", "dep", "recall", "agelt35", "agegt54"),
        *("durable", "lusd", "husd"),
    )
    return Dataset(frame.filter(pl.col("tg").is_in([0.0, 2.0, 4.0])), (), categorical_columns, 1500)


def build_real_market(load_dataset: DatasetLoader, data_directory: Path, seed: int) -> PoolMarket:
    """Build the market of a data set, with the offers' values sampled from `seed`."""
    covariates, contexts, rates, batch_size = _fit_true_rates(load_dataset, data_directory)
    revenues = np.random.default_rng([7, seed]).lognormal(0, 0.04, rates.shape[1])
    return PoolMarket(
        covariates=covariates,
        values=revenues / rates.mean(axis=0),
        baseline=np.zeros(rates.shape[1]),
        terms=(),
        batch_size=batch_size,
        pool_contexts=contexts,
        rates_by_context=dict(zip(map(np.ndarray.tobytes, contexts), rates, strict=True)),
    )


def _find_file(data_directory: Path, name: str) -> Path:
    for path in (data_directory / name, data_directory / f"{name}.gz"):
        if path.is_file():
            return path
    raise SystemExit(f"--data-directory: {data_directory} has neither {name} nor {name}.gz")


@cache
def _fit_true_rates(
    load_dataset: DatasetLoader, data_directory: Path
) -> tuple[tuple[CovariateDistribution, ...], FloatArray, FloatArray, int]:
    """Return the covariates, a pool of contexts, their rates by offer, and the batch size."""
    dataset = load_dataset(data_directory)
    frame, covariates, columns, feature_blocks = dataset.frame, [], [], []
    for name in dataset.numeric_columns:
        values = frame[name].cast(float).to_numpy()
        values = values.clip(*np.quantile(values, [0.005, 0.995]))
        mean, half_range = values.mean(), 3**0.5 * values.std()
        covariates.append(CovariateDistribution(name, (), mean - half_range, mean + half_range))
        columns.append(values)
        feature_blocks.append(((values - mean) / values.std())[:, None])
    for name in dataset.categorical_columns:
        codes = _encode_levels(frame[name])
        levels = tuple(f"level_{index}" for index in range(codes.max() + 1))
        covariates.append(CovariateDistribution(name, levels))
        columns.append(codes.astype(float))
        feature_blocks.append(np.eye(len(levels))[codes])
    features, offers = np.hstack(feature_blocks), _encode_levels(frame["offer"])
    outcomes = frame["outcome"].cast(int).to_numpy()
    pool = np.random.default_rng(0).choice(len(frame), min(_MAX_POOL_SIZE, len(frame)), False)
    rates = [
        _predict_rates(features[offers == offer], outcomes[offers == offer], features[pool])
        for offer in range(offers.max() + 1)
    ]
    contexts = np.column_stack(columns)[pool]
    return tuple(covariates), contexts, np.column_stack(rates), dataset.batch_size


def _encode_levels(column: pl.Series) -> IntArray:
    return np.unique(column.to_numpy(), return_inverse=True)[1]


def _predict_rates(
    features: FloatArray, outcomes: IntArray, pool_features: FloatArray
) -> FloatArray:
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.linear_model import LogisticRegression

    leaf_size = max(100, int(15 / outcomes.mean()))
    models = (
        LogisticRegression(max_iter=500),
        RandomForestClassifier(40, min_samples_leaf=leaf_size, max_features=0.4, random_state=0),
    )
    predictions = [model.fit(features, outcomes).predict_proba(pool_features) for model in models]
    return np.mean(predictions, axis=0)[:, 1]
