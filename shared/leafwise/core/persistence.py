"""Atomic file writes, and the format version of stored records."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from leafwise.core.errors import BadInput, LeafwiseError, ParseError, StorageError

FORMAT_VERSION = 2
"""The version that every stored record has in its field `v`."""


class _VersionHeader(msgspec.Struct):
    format_version: int = msgspec.field(name="v")


@contextmanager
def write_atomically(output_path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `output_path` if the block succeeds.

    The temporary file is created on entry, so an unwritable directory fails before the block runs.
    Any `OSError` is raised as `BadInput`.
    """
    temporary_path = output_path.with_name(f".{output_path.name}.partial")
    try:
        temporary_path.touch()
        yield temporary_path
        temporary_path.replace(output_path)
    except OSError as error:
        raise BadInput(f"cannot write {output_path}: {error.strerror or error}") from None
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def check_format_version(
    version: int,
    record_name: str,
    max_version: int = FORMAT_VERSION,
    error_type: type[LeafwiseError] = StorageError,
) -> None:
    """Reject data in a newer format, so that it is never partially read.

    Args:
        version: The format version of the stored data.
        record_name: The data's name in the error message.
        max_version: The newest version that this release reads.
        error_type: Raised if `version` exceeds `max_version`.
    """
    if version > max_version:
        raise error_type(
            f"this {record_name} has format {version} and this release reads up to {max_version}; "
            "upgrade leafwise"
        )


def decode_versioned_json[T](
    text: bytes,
    record_type: type[T],
    record_name: str,
    version_error_type: type[LeafwiseError] = BadInput,
) -> T:
    """Check the format version of one stored record, and decode it.

    Args:
        text: The record's JSON. If it is malformed, `ParseError` is raised.
        record_type: The msgspec type to decode to.
        record_name: The record's name in error messages.
        version_error_type: Raised for a newer format.
    """
    try:
        version = msgspec.json.decode(text, type=_VersionHeader).format_version
        check_format_version(version, record_name, error_type=version_error_type)
        return msgspec.json.decode(text, type=record_type)
    except msgspec.DecodeError as error:
        raise ParseError(f"not a leafwise {record_name}: {error}") from None
