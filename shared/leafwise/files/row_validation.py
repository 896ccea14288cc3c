"""Correction of parsed rows whose conversions exceed their impressions."""

from dataclasses import replace

import numpy as np

from leafwise.core.arrays import FloatArray
from leafwise.data.observations import Observations
from leafwise.tabular.diagnostics import NoteCode
from leafwise.tabular.table import Column


def reassign_orphan_conversions(history: Observations, column: Column) -> Observations:
    """Move the conversions of each row with no impressions to its offer's largest row.

    An ad platform may record a click and its impression on different rows. The largest row is the
    one whose rate changes least. `column` supplies the line numbers for the note.
    """
    is_orphan = (history.units == 0) & (history.conversions > 0)
    if not is_orphan.any():
        return history
    sorted_rows, group_starts = history.group_rows(np.arange(len(history)), by_covariates=False)
    group_sizes = np.diff(group_starts, append=len(sorted_rows))
    target_rows = np.repeat(sorted_rows[group_starts + group_sizes - 1], group_sizes)
    should_move = is_orphan[sorted_rows] & (history.units[target_rows] > 0)
    is_orphan[sorted_rows] = should_move

    def move_amounts(amounts: FloatArray) -> FloatArray:
        moved_amounts = amounts[sorted_rows[should_move]]
        increments = np.bincount(target_rows[should_move], moved_amounts, len(history))
        return np.where(is_orphan, 0, amounts) + increments

    notes = column.create_notes(
        NoteCode.CONVERSIONS_REASSIGNED,
        is_orphan,
        "Moved {conversion} from {} with no impression to the offer's largest row.",
        conversion=history.conversions[is_orphan].sum(),
    )
    return history.map_conversion_measures(move_amounts).add_notes(notes)


def cap_conversions(history: Observations, column: Column) -> Observations:
    """Cap each row's conversions at its impressions, and scale its value in proportion.

    `column` supplies the line numbers for the note.
    """
    has_excess = history.conversions > history.units
    if not has_excess.any():
        return history
    capped = np.minimum(history.conversions, history.units)
    scale = np.divide(capped, history.conversions, out=np.ones(len(history)), where=has_excess)
    notes = column.create_notes(
        NoteCode.CONVERSIONS_CAPPED,
        has_excess,
        "Capped conversions at impressions in {}, leaving out {conversion}.",
        conversion=(history.conversions - capped).sum(),
    )
    scaled = history.scale_conversions(scale)
    if scaled.valued_conversions is not None:  # rounding must not exceed `capped`
        scaled = replace(scaled, valued_conversions=np.minimum(scaled.valued_conversions, capped))
    return replace(scaled, conversions=capped).add_notes(notes)
