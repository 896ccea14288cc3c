"""The summary of what capping and imputation did to the amounts."""

import numpy as np

from leafwise.reporting.dataset import AnalysisDataset
from leafwise.reporting.schemas import ValueCapSummary


def summarize_value_cap(dataset: AnalysisDataset) -> ValueCapSummary | None:
    """Return None if no trial that got an offer has an amount, either reported or imputed."""
    experiment = dataset.experiment
    raw, capped, imputed = dataset.raw_counts, dataset.capped_counts, dataset.imputed_counts
    is_included = raw.is_trial & (raw.offer != experiment.no_offer_index)
    rows = np.flatnonzero(is_included & ((imputed.value != 0) | (raw.value != 0)))
    if not len(rows):
        return None
    removed = raw.value[rows] - capped.value[rows]
    added = imputed.value[rows] - capped.value[rows]
    margins = np.array(experiment.margins)[raw.offer[rows]] * experiment.uses_amounts
    imputed_counts = (raw.conversions - capped.valued_conversions)[rows] * experiment.uses_amounts
    cap = np.inf if capped.value_cap is None else capped.value_cap[raw.batch.argmax()]
    return ValueCapSummary(
        cap=cap if np.isfinite(cap) else None,
        capped_trials=round(raw.valued_conversions[rows] @ (removed != 0)),
        removed_amount=round(removed.sum(), 6),
        removed_profit=round(removed @ margins, 6),
        imputed_conversions=round(imputed_counts.sum(), 6),
        imputed_amount=round(added.sum(), 6),
        imputed_profit=round(added @ margins, 6),
    )
