"""The policy store on Redis. `docs/formats.md` lists its keys."""

import ssl
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha1
from itertools import batched, starmap
from secrets import token_hex
from threading import Event, Thread
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.exceptions import MasterDownError, ReadOnlyError, ResponseError
from redis.retry import Retry

from leafwise.core.backoff import add_jitter
from leafwise.core.errors import BadInput, UnavailableError
from leafwise.core.persistence import FORMAT_VERSION, check_format_version
from leafwise_services.contracts.ports import (
    AssignmentClaim,
    AssignmentSwap,
    LinkedId,
    WriteRejectedError,
)
from leafwise_services.runtime.settings import Settings

_TIMEOUT_SECONDS = 0.5  # each command is tried twice
_RESUBSCRIBE_SECONDS = 0.25
_MAX_KEYS_PER_CALL = 2_000  # a command blocks Redis, and Lua unpacks at most 8,000 values
_MAX_TRANSACTIONS_PER_CALL = 200

# An ACL may deny the channel. Watchers also poll, so a failed PUBLISH is ignored.
_PUT_POLICY_SCRIPT = """
    if tonumber(redis.call('HGET', KEYS[1], ARGV[1]) or -1) < tonumber(ARGV[2]) then
        redis.call('MSET', KEYS[2], ARGV[3], KEYS[3], ARGV[4])
        redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
        redis.pcall('PUBLISH', KEYS[1], ARGV[1])
    end
"""

# KEYS holds the assignments' keys, then the key that exists once any id is linked.
# ARGV holds each key's claimed value (empty for a lookup), then a JSON array of their batches.
# A value is `BATCH|ASSIGNMENT` if it expires after that batch, and otherwise `|ASSIGNMENT`.
# The result for a linked id is an array that holds its alias set.
_CLAIM_SCRIPT = """
    local stored, batches = redis.call('MGET', unpack(KEYS)), cjson.decode(ARGV[#ARGV])
    local claimed, writes, alias_sets = {}, {}, {}
    if table.remove(stored) then
        local alias_keys, alias_prefix = {}, KEYS[#KEYS] .. ':'
        local prefix_length = #alias_prefix - #':aliases:'
        for i = 1, #batches do
            local slash = string.find(KEYS[i], '/', prefix_length + 1, true)
            alias_keys[i] = alias_prefix .. string.sub(KEYS[i], slash + 1)
        end
        alias_sets = redis.call('MGET', unpack(alias_keys))
    end
    for i = 1, #batches do
        local key = KEYS[i]
        local value = claimed[key] or stored[i]
        if alias_sets[i] and alias_sets[i] ~= '' then
            value = {alias_sets[i]}
        elseif value then
            local separator = string.find(value, '|', 1, true)
            local is_valid = separator == 1
                or tonumber(string.sub(value, 1, separator - 1)) >= batches[i]
            value = is_valid and string.sub(value, separator + 1)
        end
        stored[i] = value
        if not value and ARGV[i] ~= '' then
            claimed[key] = ARGV[i]
            writes[#writes + 1] = key
            writes[#writes + 1] = ARGV[i]
        end
    end
    if #writes > 0 then redis.call('MSET', unpack(writes)) end
    return stored
"""

# ARGV holds each key's expected assignment and new value, either of which may be empty, then a JSON
# array of the transactions' sizes.
_SWAP_SCRIPT = """
    local results, first = {}, 1
    for index, size in ipairs(cjson.decode(ARGV[#ARGV])) do
        local is_expected, writes = true, {}
        for i = first, first + size - 1 do
            local value = redis.call('GET', KEYS[i]) or '|'
            local assignment = string.sub(value, string.find(value, '|', 1, true) + 1)
            is_expected = is_expected and assignment == ARGV[2 * i - 1]
            if ARGV[2 * i] ~= '' then
                writes[#writes + 1] = KEYS[i]
                writes[#writes + 1] = ARGV[2 * i]
            end
        end
        if is_expected and #writes > 0 then redis.call('MSET', unpack(writes)) end
        results[index], first = is_expected, first + size
    end
    return results
"""

_COMPARE_AND_SET_SCRIPT = """
    if (redis.call('GET', KEYS[1]) or '') == ARGV[1] then redis.call('SET', KEYS[1], ARGV[2]) end
    return redis.call('GET', KEYS[1]) or ''
"""


class RedisStore:
    def __init__(self, settings: Settings) -> None:
        self._redis = _create_client(settings)
        self._prefix = settings.prefix
        self._sequences_key = f"{self._prefix}:policies"
        self._marker_key = f"{self._prefix}:marker"
        self._format_key = f"{self._prefix}:format"
        self._spend_key = f"{self._prefix}:spending"
        self._aliases_key = f"{self._prefix}:aliases"  # exists once any id has been linked
        self._put_policy = self._redis.register_script(_PUT_POLICY_SCRIPT)
        self._claim_assignments = self._redis.register_script(_CLAIM_SCRIPT)
        self._swap_assignments = self._redis.register_script(_SWAP_SCRIPT)
        self._compare_and_set = self._redis.register_script(_COMPARE_AND_SET_SCRIPT)
        self._is_info_denied = False
        self._next_run_id = token_hex(20)  # replaced only once stored: each id caches a script
        self._stop_event = Event()
        self._listeners: list[Thread] = []

    def put_policy(self, experiment: str, sequence: int, record: bytes, summary: bytes) -> None:
        keys = [f"{self._prefix}:{kind}:{experiment}" for kind in ("policy", "posteriors")]
        with self._translate_errors():
            self._put_policy([self._sequences_key, *keys], [experiment, sequence, record, summary])

    def get_sequences(self) -> dict[str, int]:
        with self._translate_errors():
            sequences = self._redis.hgetall(self._sequences_key)
        return {name.decode(): int(sequence) for name, sequence in sequences.items()}

    def get_policy(self, experiment: str) -> bytes | None:
        with self._translate_errors():
            record: bytes | None = self._redis.get(f"{self._prefix}:policy:{experiment}")
        return record

    def put_spend_snapshot(self, experiment: str, encoded_snapshot: bytes) -> None:
        with self._translate_errors():
            self._redis.hset(self._spend_key, experiment, encoded_snapshot)

    def get_spend_snapshots(self) -> dict[str, bytes]:
        with self._translate_errors():
            snapshots = self._redis.hgetall(self._spend_key)
        return {name.decode(): snapshot for name, snapshot in snapshots.items()}

    def watch_policies(self, callback: Callable[[], None]) -> None:
        self._listeners.append(
            Thread(target=self._listen_for_policies, args=[callback], daemon=True)
        )
        self._listeners[-1].start()

    def claim_assignments(self, claims: Sequence[AssignmentClaim]) -> list[bytes | LinkedId | None]:
        results = []
        with self._translate_errors():
            for start in range(0, len(claims), _MAX_KEYS_PER_CALL):
                chunk = claims[start : start + _MAX_KEYS_PER_CALL]
                batches = str([claim.batch for claim in chunk])
                keys = [*self._format_claim_keys(chunk), self._aliases_key]
                results += self._claim_assignments(keys, [*map(_encode_claim, chunk), batches])
        return [LinkedId(*result) if type(result) is list else result for result in results]

    def get_assignments(self, keys: Sequence[tuple[str, str]]) -> list[bytes | None]:
        values = self._get_values(starmap(self._format_assignment_key, keys))
        return [value and value.partition(b"|")[2] for value in values]

    def swap_assignments(self, transactions: Sequence[Sequence[AssignmentSwap]]) -> list[bool]:
        results = []
        with self._translate_errors():
            for chunk in batched(transactions, _MAX_TRANSACTIONS_PER_CALL, strict=False):
                swaps = [swap for transaction in chunk for swap in transaction]
                keys = self._format_claim_keys([swap.claim for swap in swaps])
                values = [
                    value
                    for swap in swaps
                    for value in (swap.expected or b"", _encode_claim(swap.claim))
                ]
                results += self._swap_assignments(keys, [*values, str(list(map(len, chunk)))])
        return list(map(bool, results))

    def restore_assignments(self, claims: Sequence[AssignmentClaim]) -> None:
        with self._translate_errors():
            if claims:
                keys = self._format_claim_keys(claims)
                self._redis.mset(dict(zip(keys, map(_encode_claim, claims), strict=True)))

    def get_alias_sets(self, unit_ids: Sequence[str]) -> list[bytes | None]:
        return [value or None for value in self._get_values(map(self._format_alias_key, unit_ids))]

    def put_alias_sets(self, encoded_sets: Mapping[str, bytes | None]) -> None:
        with self._translate_errors():
            for chunk in batched(encoded_sets.items(), _MAX_KEYS_PER_CALL, strict=False):
                # An empty value marks a deleted set, because the documented ACL does not allow DEL.
                values = {self._format_alias_key(unit_id): value or b"" for unit_id, value in chunk}
                self._redis.mset(values | {self._aliases_key: b"1"})

    def get_recovery_token(self) -> str | None:
        """Return the marker, or None if it shows that the store is synchronized.

        The marker is `whole RUN_ID` if synchronized, and otherwise `gap NONCE RUN_ID`. A restart or
        a failover may lose the latest writes, so a marker with another run id is replaced.
        """
        with self._translate_errors():
            marker, version = self._redis.mget(self._marker_key, self._format_key)
            check_format_version(int(version or FORMAT_VERSION), "policy store")
            marker = (marker or b"").decode()
            run_id = self._get_run_id(marked_run_id=marker.rpartition(" ")[2])
        if not marker.endswith(f" {run_id}"):
            marker = self._mark_unsynchronized(marker, run_id)
        return None if marker == f"whole {run_id}" else marker

    def mark_synchronized(self, recovery_token: str) -> None:
        with self._translate_errors():
            self._compare_and_set(
                [self._marker_key], [recovery_token, f"whole {recovery_token.rpartition(' ')[2]}"]
            )

    def check_health(self) -> list[str]:
        with self._translate_errors():
            # A replica or a full server rejects this, even though the key exists.
            self._redis.set(self._format_key, FORMAT_VERSION, nx=True)
            # An older release must refuse the store, since it cannot read what this one writes.
            version = self._redis.get(self._format_key)
            if version and int(version) < FORMAT_VERSION:
                self._compare_and_set([self._format_key], [version, FORMAT_VERSION])
            memory = self._read_info("memory")
        eviction_policy = memory.get("maxmemory_policy", "")
        if memory.get("maxmemory") and eviction_policy.startswith("allkeys"):
            return [
                f"Redis's maxmemory-policy={eviction_policy} evicts assignments; "
                "set it to noeviction"
            ]
        return []

    def close(self) -> None:
        self._stop_event.set()
        for listener in self._listeners:
            listener.join()
        self._redis.close()

    def _get_values(self, keys: Iterable[str]) -> list[bytes | None]:
        with self._translate_errors():
            chunks = batched(keys, _MAX_KEYS_PER_CALL, strict=False)
            return [value for chunk in chunks for value in self._redis.mget(chunk)]

    def _read_info(self, section: str) -> dict[str, Any]:
        """Return INFO `section`, or {} if INFO is renamed or denied (as by `-@dangerous`)."""
        if not self._is_info_denied:
            try:
                return dict(self._redis.info(section))
            except ResponseError:
                self._is_info_denied = True
        return {}

    def _get_run_id(self, marked_run_id: str) -> str:
        """Return an id that changes with each restart and each failover.

        Without INFO, the script cache identifies the run, since Redis 7 neither persists nor
        replicates it: `marked_run_id` is current while the script that holds it is cached.
        """
        if run_id := self._read_info("server").get("run_id"):
            return str(run_id)
        digest = sha1(_format_run_script(marked_run_id), usedforsecurity=False).hexdigest()
        [is_cached] = self._redis.script_exists(digest)
        return marked_run_id if is_cached else self._next_run_id

    def _mark_unsynchronized(self, old_marker: str, run_id: str) -> str:
        """Record possible data loss. Return the stored marker, which may be another process's."""
        marker = f"gap {token_hex(8)} {run_id}"
        # A server that rejects the marker is still unsynchronized, and still serves reads.
        with suppress(WriteRejectedError), self._translate_errors():
            self._redis.script_load(_format_run_script(run_id))
            marker = (
                self._compare_and_set([self._marker_key], [old_marker, marker]).decode() or marker
            )
            self._next_run_id = token_hex(20)
        return marker

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except ResponseError as error:
            if isinstance(error, ReadOnlyError | MasterDownError):
                # A demoted primary keeps its connections open. New ones reach its successor.
                self._redis.connection_pool.disconnect(inuse_connections=False)
            raise WriteRejectedError(f"Redis rejected a command: {error}") from None
        except redis.RedisError as error:
            raise UnavailableError(f"cannot use Redis: {error}") from None

    def _format_assignment_key(self, experiment: str, unit_id: str) -> str:
        return f"{self._prefix}:answer:{experiment}/{unit_id}"

    def _format_claim_keys(self, claims: Sequence[AssignmentClaim]) -> list[str]:
        return [self._format_assignment_key(claim.experiment, claim.unit_id) for claim in claims]

    def _format_alias_key(self, unit_id: str) -> str:
        return f"{self._aliases_key}:{unit_id}"

    def _listen_for_policies(self, callback: Callable[[], None]) -> None:
        while not self._stop_event.is_set():
            # Watchers also poll, and their polls report any connection error.
            with suppress(Exception), self._redis.pubsub() as subscription:
                subscription.subscribe(self._sequences_key)
                while not self._stop_event.is_set():
                    if subscription.get_message(timeout=0.1):
                        callback()
            self._stop_event.wait(add_jitter(_RESUBSCRIBE_SECONDS))


def _encode_claim(claim: AssignmentClaim) -> bytes:
    if claim.assignment is None:
        return b""
    if claim.expires_after_batch:
        return b"%d|%b" % (claim.batch, claim.assignment)
    return b"|" + claim.assignment


def _format_run_script(run_id: str) -> bytes:
    return f"return '{run_id}'".encode()


def _create_client(settings: Settings) -> Any:
    url = settings.redis.get_secret_value()
    options: dict[str, Any] = {
        "password": settings.redis_password.get_secret_value() or None,
        "socket_timeout": _TIMEOUT_SECONDS,
        "socket_connect_timeout": _TIMEOUT_SECONDS,
        "retry": Retry(NoBackoff(), 1),
    }
    try:
        if parse_url(url).keys() & {"ssl_ca_certs", "ssl_ca_path"}:  # type: ignore[no-untyped-call]
            # Strict mode rejects a private CA without keyUsage. Chain and name are still verified.
            options["ssl_exclude_verify_flags"] = [ssl.VERIFY_X509_STRICT]
        return redis.Redis.from_url(url, **options)
    except ValueError:
        # The URL may contain a password, so the message omits it.
        raise BadInput(
            "LEAFWISE_REDIS: must be a URL like redis://host:6379 or rediss://…"
        ) from None
