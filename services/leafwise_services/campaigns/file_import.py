"""`leafwise import`: upload files to a running experiment, one batch at a time."""

from collections.abc import Iterable, Iterator, Sequence
from math import isnan
from pathlib import Path

import httpx
import msgspec
import numpy as np
from pydantic import BaseModel

from leafwise.client.protocol import build_experiment_path
from leafwise.core import limits
from leafwise.core.errors import BadInput
from leafwise.data.contexts import decode_contexts
from leafwise.data.counts import Counts
from leafwise.experiment import Experiment
from leafwise.files.aggregation import FileAggregate
from leafwise.files.file_series import compute_batch_fingerprints, compute_file_fingerprint
from leafwise.tabular.diagnostics import NoteCode
from leafwise_services.campaigns.api_client import fetch_status, send_request
from leafwise_services.contracts.import_records import (
    ADDED_MEASURES,
    COLUMN_BY_MEASURE,
    ImportResponse,
)

_MAX_CHUNK_BYTES = 2 << 20


class ImportedBatch(BaseModel):
    file: str
    batch: int | None  # None if the batch had already been imported
    units: int  # trials


class ImportResult(BaseModel):
    batches: list[ImportedBatch]
    notes: list[str]


def fetch_experiment(http: httpx.Client, name: str) -> Experiment:
    """Return the active spec of the running experiment `name`."""
    return Experiment.from_dict(fetch_status(http, name)["spec"])


def import_files(
    http: httpx.Client, experiment: Experiment, files: Sequence[FileAggregate], randomized: bool
) -> ImportResult:
    """Upload the counts of `files` to the running `experiment`.

    A file without a batch column joins the open batch, which closes before the next file.

    Args:
        http: The client, with the server's base URL.
        experiment: The active spec on the server.
        files: The aggregated files, in batch order.
        randomized: Whether offers were assigned at random, in files without such a column.

    Raises:
        BadInput: A file has rows whose window is open. An imported row can never be updated.
    """
    if open_file := next((file for file in files if file.all_trials.has_pending), None):
        raise BadInput(
            f"{open_file.name}: by `decided_at`, some rows' `window` of {experiment.window} is "
            "still open, and imported rows are final; import the file once it has closed"
        )
    path = build_experiment_path(experiment.name)

    def fetch_open_batch() -> int:
        return fetch_status(http, experiment.name)["batch"]

    result = ImportResult(batches=[], notes=[])
    next_batch = 0
    files = [file.infer_randomized_column(randomized) for file in files]
    for file in files:
        # The server assigns the batch numbers, so the reader's numbering does not apply.
        result.notes += (note for note in file.notes if note.code != NoteCode.BATCH_ASSIGNED)
        source = _describe_source(experiment, file)
        batch_fingerprints = compute_batch_fingerprints(experiment, file)
        for file_batch in np.unique(file.counts.batch).tolist():
            if file.has_batches:
                next_batch = file_batch
            has_imported = any(imported.batch is not None for imported in result.batches)
            if has_imported and fetch_open_batch() < next_batch:
                send_request(http, "POST", f"{path}/close-batch", accepted_status=409)
            batch = file_batch if file.has_batches else max(fetch_open_batch(), next_batch)
            shared_fields = {
                "source": source | {"round": batch_fingerprints.get(file_batch)},
                "piece": file_batch if file.has_batches else 0,
                "batch": batch,
            }
            is_new = _upload_groups(
                http,
                f"{path}/imports",
                shared_fields,
                _generate_groups(experiment, file, file_batch),
            )
            unit_count = round(file.trials.units @ (file.trials.batch == file_batch))
            result.batches.append(
                ImportedBatch(file=file.name, batch=batch if is_new else None, units=unit_count)
            )
            if is_new:
                next_batch = batch + 1
    return result


def _describe_source(experiment: Experiment, file: FileAggregate) -> dict[str, object]:
    name = "".join(filter(str.isprintable, Path(file.name).name))[-60:]
    return {
        "file": compute_file_fingerprint(experiment, file),
        "name": name,
        "dates": file.dates,
        "round": None,
    }


def _upload_groups(
    http: httpx.Client, path: str, shared_fields: dict[str, object], groups: Iterable[object]
) -> bool:
    """Upload `groups` in chunks. Return False if the server had already imported them."""
    encoded_groups = [msgspec.Raw(msgspec.json.encode(group)) for group in groups]
    chunk_size = min(
        _MAX_CHUNK_BYTES // max(map(len, encoded_groups), default=1), limits.MAX_BULK_ITEMS
    )
    starts = range(0, len(encoded_groups), chunk_size)
    for chunk_index, start in enumerate(starts):
        chunk = {
            "number": chunk_index,
            "parts": len(starts),
            "groups": encoded_groups[start : start + chunk_size],
        }
        response = send_request(http, "POST", path, msgspec.json.encode(shared_fields | chunk))
        if ImportResponse.model_validate_json(response).state == "known":
            return chunk_index > 0  # an earlier attempt uploaded the remaining chunks
    return True


def _generate_groups(experiment: Experiment, file: FileAggregate, batch: int) -> Iterator[object]:
    """Yield the import request's `groups` entries for the rows of `file` in `batch`."""
    offer_names = [*experiment.offer_names, None]
    for goal, goal_counts in {experiment.goal: file.counts, **file.secondary}.items():
        counts: Counts = goal_counts.filter_rows(goal_counts.batch == batch)
        fields = {name: name for name in ("randomized", "shown", "restricted", "probability")}
        fields |= {name: name for name in ("is_trial", "is_observation", "is_repeat")}
        fields |= COLUMN_BY_MEASURE | {name: name for name in ADDED_MEASURES}
        rows = zip(*(getattr(counts, field).tolist() for field in fields), strict=True)
        contexts = decode_contexts(experiment.covariates, counts.covariates)
        clusters = [-1] * len(contexts) if counts.cluster is None else counts.cluster.tolist()
        offers = counts.offer.tolist()
        for offer, context, cluster, row in zip(offers, contexts, clusters, rows, strict=True):
            values = {
                field: None if isnan(value) else value
                for field, value in zip(fields.values(), row, strict=True)
            }
            values["cluster"] = None if cluster < 0 else cluster
            yield {"goal": goal, "offer": offer_names[offer], "context": context, **values}
