"""httpcore network backends in which every operation ends by the current request's deadline.

httpcore's own timeouts apply to each operation, so they restart with every byte that arrives.
These backends ignore those `timeout` arguments, and use the time that remains until `DEADLINE`.
"""

import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from ssl import SSLContext
from typing import Any

import httpcore

from leafwise.client.resolver import HostResolver

DEADLINE: ContextVar[float] = ContextVar("deadline")  # on the `time.monotonic` clock

_CONNECT_ERRORS = (httpcore.ConnectError, httpcore.ConnectTimeout)


def get_remaining_seconds() -> float:
    """Return the seconds until `DEADLINE`, or raise `TimeoutError` if it has passed."""
    remaining_seconds = DEADLINE.get() - time.monotonic()
    if remaining_seconds <= 0:
        raise TimeoutError("timed out")
    return remaining_seconds


@contextmanager
def _raise_as_connect_error() -> Iterator[None]:
    """Raise a failed lookup or an expired deadline as an error that means "nothing was sent"."""
    try:
        yield
    except TimeoutError as error:
        raise httpcore.ConnectTimeout(str(error)) from error
    except OSError as error:
        raise httpcore.ConnectError(str(error)) from error


class DeadlineBackend(httpcore.NetworkBackend):
    def __init__(self, resolver: HostResolver) -> None:
        self._resolver = resolver

    def connect_tcp(
        self, host: str, port: int, *args: Any, **kwargs: Any
    ) -> httpcore.NetworkStream:
        """Try each address. All but the last get half the remaining time, in case they hang."""
        connect = httpcore.SyncBackend().connect_tcp
        with _raise_as_connect_error():
            *addresses, last_address = self._resolver.resolve(get_remaining_seconds())
            for address in addresses:
                with suppress(*_CONNECT_ERRORS):
                    return _DeadlineStream(connect(address, port, get_remaining_seconds() / 2))
            return _DeadlineStream(connect(last_address, port, get_remaining_seconds()))


class _DeadlineStream(httpcore.NetworkStream):
    def __init__(self, stream: httpcore.NetworkStream) -> None:
        self._stream = stream

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        return self._stream.read(max_bytes, get_remaining_seconds())

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        # The wrapped stream's `write` restarts its timeout after each partial send.
        connection: socket.socket = self._stream.get_extra_info("socket")
        unsent = memoryview(buffer)
        try:
            while unsent:
                connection.settimeout(get_remaining_seconds())
                unsent = unsent[connection.send(unsent) :]
        except TimeoutError:
            raise
        except OSError as error:  # after a WriteError, httpcore still reads an early response
            raise httpcore.WriteError(error) from error

    def start_tls(
        self,
        ssl_context: SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,
    ) -> httpcore.NetworkStream:
        try:
            timeout = get_remaining_seconds()
            return _DeadlineStream(self._stream.start_tls(ssl_context, server_hostname, timeout))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._stream.close()

    def get_extra_info(self, info: str) -> Any:
        return self._stream.get_extra_info(info)


class AsyncDeadlineBackend(httpcore.AsyncNetworkBackend):
    """Uses a timeout per operation, because cancellation could interrupt httpcore's cleanup."""

    def __init__(self, resolver: HostResolver) -> None:
        self._resolver = resolver

    async def connect_tcp(
        self, host: str, port: int, *args: Any, **kwargs: Any
    ) -> httpcore.AsyncNetworkStream:
        connect = httpcore.AnyIOBackend().connect_tcp
        with _raise_as_connect_error():
            *addresses, last_address = await self._resolver.resolve_async(get_remaining_seconds())
            for address in addresses:
                with suppress(*_CONNECT_ERRORS):
                    stream = await connect(address, port, get_remaining_seconds() / 2)
                    return _AsyncDeadlineStream(stream)
            return _AsyncDeadlineStream(await connect(last_address, port, get_remaining_seconds()))


class _AsyncDeadlineStream(httpcore.AsyncNetworkStream):
    def __init__(self, stream: httpcore.AsyncNetworkStream) -> None:
        self._stream = stream

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        return await self._stream.read(max_bytes, get_remaining_seconds())

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        await self._stream.write(buffer, get_remaining_seconds())

    async def start_tls(
        self,
        ssl_context: SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,
    ) -> httpcore.AsyncNetworkStream:
        try:
            stream = await self._stream.start_tls(
                ssl_context, server_hostname, get_remaining_seconds()
            )
        except BaseException:
            await self.aclose()
            raise
        return _AsyncDeadlineStream(stream)

    async def aclose(self) -> None:
        await self._stream.aclose()

    def get_extra_info(self, info: str) -> Any:
        return self._stream.get_extra_info(info)
