"""The summary of each batch."""

from itertools import zip_longest

import numpy as np

from leafwise.reporting.best_offer import OfferRanking
from leafwise.reporting.dataset import AnalysisDataset
from leafwise.reporting.schemas import BatchSummary

_MIN_LISTED_PROBABILITY = 0.0005  # of being best


def summarize_batches(
    dataset: AnalysisDataset, latest_ranking: OfferRanking | None
) -> list[BatchSummary]:
    """Summarize each batch of `dataset`.

    `latest_ranking` is the ranking after the last batch. If it is None, no batch has a ranking.
    """
    experiment = dataset.experiment
    names = experiment.offer_names
    counts_by_batch = dict(dataset.imputed_counts.select_trials().group_by_batch())
    batches = list(counts_by_batch)
    observations = dataset.raw_observations
    observed_batches, batch_indices = np.unique(observations.batch, return_inverse=True)
    observation_counts = dict(
        zip(observed_batches.tolist(), np.bincount(batch_indices, observations.units), strict=True)
    )
    summaries = []
    for batch, next_batch in zip_longest(batches, batches[1:]):
        counts = counts_by_batch[batch]
        ranking = latest_ranking
        if latest_ranking and next_batch is not None:
            ranking = OfferRanking.from_fit(experiment, dataset.get_fit_before_batch(next_batch))
        unit_counts = (
            np.rint(counts.sum_by_offer(counts.units, len(names) + 1)).astype(int).tolist()
        )
        offered = dataset.select_offered_rows(counts)
        summary = BatchSummary(
            batch=batch,
            units=sum(unit_counts),
            observations=round(observation_counts.get(batch, 0)),
            conversions=offered.conversions.sum(),
            profit=round(float(dataset.compute_profits(offered).total.sum()), 6),
            offers={name: count for name, count in zip(names, unit_counts, strict=False) if count},
            probability_best=_get_best_probabilities(names, ranking) if ranking else None,
        )
        summaries.append(summary)
    return summaries


def _get_best_probabilities(names: list[str], ranking: OfferRanking) -> dict[str, float]:
    return {
        name: probability
        for name, probability in zip(names, ranking.probability_best.tolist(), strict=True)
        if probability > _MIN_LISTED_PROBABILITY
    }
