"""Reading of several files as consecutive batches, with detection of duplicated data."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from hashlib import blake2b
from itertools import combinations
from pathlib import Path
from zlib import crc32

import numpy as np

from leafwise.core.arrays import FloatArray, IntArray
from leafwise.core.errors import BadInput
from leafwise.data.counts import Counts
from leafwise.experiment import Experiment
from leafwise.files.aggregation import FileAggregate, mark_repeat_trials
from leafwise.files.trial_times import AsOf, Cutoff
from leafwise.files.unit_index import find_repeated_hashes
from leafwise.tabular.dates import order_by_dates
from leafwise.tabular.diagnostics import DiagnosticNote, NoteCode


def read_file_series(
    experiment: Experiment,
    paths: Sequence[Path],
    progress: Callable[[Path, float], object] = lambda *_: None,
    as_of: AsOf = None,
) -> list[FileAggregate]:
    """Aggregate each file, and return the results in the order of their reporting dates.

    A file with no batch column gets the batch number after those of the preceding files. A unit's
    later rows are repeat trials, in whichever file they are.

    Args:
        experiment: The spec that describes the files.
        paths: The files. One with no reporting dates keeps its index.
        progress: Receives a path and the fraction of that file that has been read.
        as_of: The time up to which the files are complete, as for `leafwise.fit`.

    Raises:
        BadInput: A file is invalid, or two files contain the same data or overlapping dates.
    """
    cutoff = Cutoff.from_argument(as_of)
    files = [
        FileAggregate.scan_file(experiment, path, partial(progress, path), cutoff) for path in paths
    ]
    repeated_hashes = find_repeated_hashes([file.units for file in files])
    if len(files) < 2:
        return mark_repeat_trials(experiment, files, repeated_hashes)
    _reject_duplicate_files(experiment, files, has_repeated_ids=len(repeated_hashes) > 0)
    files = _sort_by_dates(files)
    next_batch = 0
    for index, file in enumerate(files):
        files[index] = file.assign_batch(next_batch)
        next_batch = max(next_batch, int(files[index].all_counts.batch.max(initial=-1)) + 1)
    files = mark_repeat_trials(experiment, files, repeated_hashes)
    for index, file in enumerate(files):
        batches = np.unique(file.all_counts.batch).tolist()
        notes = list(file.notes)
        if 0 < len(batches) < 10:
            text = f"Taken as batch {', '.join(map(str, batches))}."
            notes.append(DiagnosticNote(NoteCode.BATCH_ASSIGNED, text))
        file_name = Path(file.name).name
        prefixed_notes = tuple(DiagnosticNote(note.code, f"{file_name}: {note}") for note in notes)
        files[index] = replace(file, notes=prefixed_notes)
    return files


def compute_file_fingerprint(experiment: Experiment, file: FileAggregate) -> str:
    """Return a digest of `file` that is independent of its format and row order.

    Import records store the digest, so its computation must not change.
    """
    counts = _select_fingerprint_rows(experiment, file)
    date_bounds = (file.dates.month_first or file.dates.day_first) if file.dates else None
    batch = counts.batch if file.has_batches else np.zeros_like(counts.batch)
    suffix = f"{date_bounds} {file.unit_set_signature}"
    return _compute_digest(experiment, counts, [batch, counts.conversions.round(6)], suffix)


def compute_batch_fingerprints(experiment: Experiment, file: FileAggregate) -> dict[int, str]:
    """Return a digest of each batch's assignments, which ignores the outcomes.

    The result is empty if `file` has reporting dates or has no batch numbers. Import records store
    the digests, so their computation must not change.
    """
    if file.dates or not file.has_batches:
        return {}
    counts = _select_fingerprint_rows(experiment, file)
    assigned = counts.filter_rows(counts.offer != experiment.no_offer_index)
    # Without dates, a cumulative export of planned ad sets is indistinguishable from a new period.
    if file.is_planned:
        return {batch: f"ad sets of batch {batch}" for batch, _ in assigned.group_by_batch()}
    return {
        batch: _compute_digest(experiment, batch_counts, [], str(batch))
        for batch, batch_counts in assigned.group_by_batch()
    }


def _select_fingerprint_rows(experiment: Experiment, file: FileAggregate) -> Counts:
    """Return groups of decisions, whatever their amounts, times and repeat trials."""
    counts = file.unmarked_counts.select_observations()
    is_logged = ~np.isnan(counts.probability)
    counts = counts.filter_rows((counts.offer != experiment.no_offer_index) | is_logged)
    return replace(
        counts,
        is_trial=counts.is_observation,
        value=np.zeros_like(counts.value),
        age=None,
        delay=None,
    ).merge_duplicate_rows()


def _compute_digest(
    experiment: Experiment, counts: Counts, extra_columns: list[FloatArray | IntArray], suffix: str
) -> str:
    offer_hashes = np.array([crc32(name.encode()) for name in (*experiment.offer_names, "")])
    columns = [counts.covariates, offer_hashes[counts.offer], counts.units, *extra_columns]
    matrix = np.nan_to_num(np.column_stack(columns), nan=np.inf)
    sorted_rows = matrix[np.lexsort(matrix.T)]
    return blake2b(sorted_rows.tobytes() + suffix.encode(), digest_size=16).hexdigest()


def _reject_duplicate_files(
    experiment: Experiment, files: Sequence[FileAggregate], *, has_repeated_ids: bool
) -> None:
    fingerprints = [compute_file_fingerprint(experiment, file) for file in files]
    batch_fingerprints = [compute_batch_fingerprints(experiment, file).items() for file in files]
    for (first_index, first), (second_index, second) in combinations(enumerate(files), 2):
        if fingerprints[first_index] == fingerprints[second_index] and first.all_counts.units.any():
            raise BadInput(
                f"{second.name} is the same as {first.name}, and would count twice; give one"
            )
        names = f"{first.name} and {second.name}"
        may_share_units = has_repeated_ids and first.has_batches and second.has_batches
        if may_share_units and (shared_count := _count_shared_units(first, second)):
            raise BadInput(
                f"{names} hold {shared_count:,} of the same units in the same batch, "
                "who would count twice; give only the later file"
            )
        if shared_batches := batch_fingerprints[first_index] & batch_fingerprints[second_index]:
            batch, _ = min(shared_batches)
            raise BadInput(
                f"{names} both hold batch {batch}, which would count twice; give only the "
                "later file, or, if they cover different days, export them with their dates"
            )


def _count_shared_units(first: FileAggregate, second: FileAggregate) -> int:
    """Return the number of (unit, batch) pairs that are in both files."""
    if not len(np.intersect1d(first.all_counts.batch, second.all_counts.batch)):
        return 0
    hashes = first.units.compute_batch_hashes(), second.units.compute_batch_hashes()
    return len(np.intersect1d(*hashes))


def _sort_by_dates(files: list[FileAggregate]) -> list[FileAggregate]:
    """Sort the files that have reporting dates. The other files keep their indices."""
    dates_by_index = {index: file.dates for index, file in enumerate(files) if file.dates}
    dated_files = [files[index] for index in dates_by_index]
    sorted_files = list(files)
    if len(dated_files) > 1:
        order = order_by_dates([file.name for file in dated_files], list(dates_by_index.values()))
        for target_index, source_index in zip(dates_by_index, order, strict=True):
            sorted_files[target_index] = dated_files[source_index]
    return sorted_files
