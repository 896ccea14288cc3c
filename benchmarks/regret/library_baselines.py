"""Baseline learners from third-party libraries, each imported on first use."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from leafwise.core.arrays import FloatArray
from leafwise.data.counts import Counts
from reference_baselines import BaselineLearner, encode_contexts, select_best_actions


@dataclass
class LightGbmLearner(BaselineLearner):
    """Greedy LightGBM on covariates, offer and batch, started from each offer's pooled rate."""

    round_count: int = 50
    leaf_count: int = 4
    learning_rate: float = 0.25
    l2: float = 30.0
    min_gain: float = 0.0

    def fit(self, counts: Counts) -> None:
        import lightgbm

        offer_count, covariate_count = len(self.market.values), counts.covariates.shape[1]
        conversions = np.bincount(counts.offer, counts.conversions, offer_count)
        unit_counts = np.bincount(counts.offer, minlength=offer_count)
        self.initial_log_odds = np.log((conversions + 1) / (unit_counts - conversions + 1))
        self.batch = counts.batch.max()
        settings = {
            "objective": "binary", "num_leaves": self.leaf_count,
            "learning_rate": self.learning_rate,
            "lambda_l2": self.l2, "min_gain_to_split": self.min_gain, "min_data_in_leaf": 200,
            "max_bin": 31, "max_cat_to_onehot": 3, "bin_construct_sample_cnt": 20_000,
            "num_threads": 1, "force_row_wise": True, "verbose": -1,
        }  # fmt: skip
        data = lightgbm.Dataset(
            np.column_stack([counts.covariates, counts.offer, counts.batch]),
            counts.conversions,
            init_score=self.initial_log_odds[counts.offer],
            categorical_feature=[
                column_index
                for column_index, covariate in enumerate(self.market.covariates)
                if covariate.levels
            ]
            + [covariate_count],
        )
        self.model = lightgbm.train(settings, data, self.round_count)

    def predict_probabilities(self, contexts: FloatArray) -> FloatArray:
        rows = np.column_stack(
            [contexts, np.zeros(len(contexts)), np.full(len(contexts), self.batch)]
        )
        logit = np.tile(self.initial_log_odds, (len(contexts), 1))
        for action in range(len(self.initial_log_odds)):
            rows[:, -2] = action
            logit[:, action] += self.model.predict(rows, raw_score=True, num_threads=1)
        return select_best_actions(self.market, 1 / (1 + np.exp(-logit)))


@dataclass
class LinTsLearner(BaselineLearner):
    """MABWiser's LinTS on conversions, selecting the action with the highest sampled profit."""

    alpha: float = 0.03
    l2: float = 2000.0

    def fit(self, counts: Counts) -> None:
        from mabwiser.mab import MAB, LearningPolicy

        policy = LearningPolicy.LinTS(alpha=self.alpha, l2_lambda=self.l2)
        self.mab = MAB(
            list(range(len(self.market.values))), policy, seed=int(self.rng.integers(2**31))
        )
        self.mab.fit(counts.offer, counts.conversions, self._build_features(counts.covariates))

    def _build_features(self, contexts: FloatArray) -> FloatArray:
        features = encode_contexts(self.market, contexts)
        features[:, 0] = 100.0  # keeps the ridge penalty off the intercept
        return features

    def predict_probabilities(self, contexts: FloatArray) -> FloatArray:
        draws = self.mab.predict_expectations(self._build_features(contexts))
        return select_best_actions(self.market, np.array([list(row.values()) for row in draws]))


@dataclass
class TreeBanditLearner(BaselineLearner):
    """MABWiser's TreeBandit (one tree per offer) with UCB1 leaves; alpha 0 is greedy."""

    leaf_count: int = 4
    min_leaf: int = 1000
    alpha: float = 0.0

    def fit(self, counts: Counts) -> None:
        from mabwiser.mab import MAB, LearningPolicy, NeighborhoodPolicy

        trees = NeighborhoodPolicy.TreeBandit(
            {"max_leaf_nodes": self.leaf_count, "min_samples_leaf": self.min_leaf}
        )
        arms = list(range(len(self.market.values)))
        self.mab = MAB(
            arms, LearningPolicy.UCB1(self.alpha), trees, seed=int(self.rng.integers(2**31))
        )
        self.mab.fit(
            counts.offer, counts.conversions, encode_contexts(self.market, counts.covariates)
        )

    def predict_probabilities(self, contexts: FloatArray) -> FloatArray:
        # MABWiser predicts row by row, which is slow, so predict only one row per leaf.
        features = encode_contexts(self.market, contexts)
        rates = np.zeros((len(contexts), len(self.market.values)))
        for action, tree in self.mab._imp.arm_to_tree.items():
            _, first_rows, leaf = np.unique(
                tree.apply(features), return_index=True, return_inverse=True
            )
            predictions = self.mab.predict_expectations(features[np.r_[first_rows, 0]])
            rates[:, action] = np.array([prediction[action] for prediction in predictions])[leaf]
        return select_best_actions(self.market, rates)


@dataclass
class VowpalWabbitLearner(BaselineLearner):
    """``--cb_explore_adf`` with context-by-offer interactions, learning online from profit.

    "No offer" is an action without features, so its predicted cost is exactly zero.
    ``weighted=False`` reports every propensity as 1, turning importance weights off.
    """

    explore: str = "--epsilon 0"
    learning_rate: float = 0.5
    weighted: bool = False
    trained_row_count: int = field(default=0, init=False)
    model: bytes = field(default=b"", init=False)

    def _format_contexts(self, contexts: FloatArray) -> list[str]:
        """Format each context as the shared line of a Vowpal Wabbit example."""
        columns = [np.full(len(contexts), "shared |u bias", dtype=object)]
        for column_index, (covariate, column) in enumerate(
            zip(self.market.covariates, contexts.T, strict=True)
        ):
            if covariate.levels:
                tokens = [f"c{column_index}_{level}" for level in range(len(covariate.levels))]
                code = column
            else:
                grid = covariate.standardize(
                    covariate.low + (np.arange(100) + 0.5) / 100 * (covariate.high - covariate.low)
                )
                tokens = [f"n{column_index}:{value:.2f}" for value in grid]
                code = (column - covariate.low) / (covariate.high - covariate.low) * 100
            code = np.nan_to_num(np.clip(code, 0, len(tokens) - 1), nan=len(tokens)).astype(int)
            columns.append(np.array([*tokens, f"missing{column_index}"], dtype=object)[code])
        return [" ".join(row) + "\n" for row in zip(*columns, strict=True)]

    def _run_workspace(self, text: str, learn: bool) -> str:
        """Train on the examples in `text` if `learn` is true, or else return predictions."""
        from vowpalwabbit import Workspace

        with tempfile.TemporaryDirectory() as directory:
            data_path, model_path, output_path = (
                Path(directory, name) for name in ("data", "model", "out")
            )
            data_path.write_text(text)
            model_path.write_bytes(self.model)
            setup = f"--cb_explore_adf {self.explore} -b 16 -q ua --ignore_linear u"
            args = ["-i", str(model_path)] if self.model else setup.split()
            args += ["--quiet", "--noconstant", "-l", str(self.learning_rate), "-d", str(data_path)]
            if self.model:
                args += ["--ignore_linear", "u"]
            args += ["-f", str(output_path)] if learn else ["-t", "-p", str(output_path)]
            Workspace(arg_list=args).finish()
            if learn:
                self.model = output_path.read_bytes()
                return ""
            return output_path.read_text()

    def _format_actions(self) -> list[str]:
        return [f"|a any o{action}\n" for action in range(len(self.market.values))] + [
            "|n none:0\n\n"
        ]

    def fit(self, counts: Counts) -> None:
        new_rows = slice(self.trained_row_count, None)
        self.trained_row_count = len(counts.offer)
        offer, actions = counts.offer[new_rows], self._format_actions()
        prefixes = ["".join(actions[:action]) for action in range(len(actions))]
        suffixes = ["".join(actions[action:]) for action in range(len(actions))]
        loss = self.market.cost - self.market.values[offer] * counts.conversions[new_rows]
        propensities = counts.probability[new_rows] if self.weighted else np.ones(len(offer))
        rows = zip(
            self._format_contexts(counts.covariates[new_rows]),
            offer.tolist(),
            loss.tolist(),
            propensities.tolist(),
            strict=True,
        )
        self._run_workspace(
            "".join(
                f"{shared}{prefixes[action]}0:{cost:.4f}:{propensity:.4f} {suffixes[action]}"
                for shared, action, cost, propensity in rows
            ),
            learn=True,
        )

    def predict_probabilities(self, contexts: FloatArray) -> FloatArray:
        actions = "".join(self._format_actions())
        text = self._run_workspace(
            actions.join(self._format_contexts(contexts)) + actions, learn=False
        )
        pairs = np.array(text.replace(":", " ").replace(",", " ").split(), dtype=float).reshape(
            len(contexts), -1, 2
        )
        propensities = np.take_along_axis(pairs[:, :, 1], pairs[:, :, 0].argsort(axis=1), axis=1)
        return propensities / propensities.sum(axis=1, keepdims=True)
