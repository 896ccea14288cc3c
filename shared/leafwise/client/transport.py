"""httpx transports in which a request's `timeout` covers pool wait, send and receive."""

import asyncio
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpcore
import httpx

from leafwise.client.network import (
    DEADLINE,
    AsyncDeadlineBackend,
    DeadlineBackend,
    get_remaining_seconds,
)
from leafwise.client.resolver import HostResolver
from leafwise.core import limits

# Enforced by a semaphore: httpcore's own queue restarts its timeout when it loses a connection
# to another request, and never frees a connection that it assigns to a request as that times out.
MAX_CONNECTIONS = 100
_KEEPALIVE_SECONDS = 50
_MAX_TIMEOUT_SECONDS = 86_400  # sockets and locks reject an infinite timeout
_POOL_TIMEOUT_MESSAGE = f"all {MAX_CONNECTIONS} connections were in use"


class DeadlineTransport(httpx.BaseTransport):
    def __init__(self, base_url: str) -> None:
        self._pool = httpcore.ConnectionPool(**_build_pool_options(base_url, DeadlineBackend))
        self._semaphore = threading.Semaphore(MAX_CONNECTIONS)

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        with _enforce_deadline(request):
            if not self._semaphore.acquire(timeout=get_remaining_seconds()):
                raise httpx.PoolTimeout(_POOL_TIMEOUT_MESSAGE)
            try:
                body = bytearray()
                with self._pool.stream(**_convert_request(request)) as response:
                    for chunk in response.iter_stream():
                        _append_chunk(body, chunk)
                return _convert_response(response, body)
            finally:
                self._semaphore.release()

    def close(self) -> None:
        self._pool.close()


class AsyncDeadlineTransport(httpx.AsyncBaseTransport):
    def __init__(self, base_url: str) -> None:
        options = _build_pool_options(base_url, AsyncDeadlineBackend)
        self._pool = httpcore.AsyncConnectionPool(**options)
        self._semaphore = asyncio.Semaphore(MAX_CONNECTIONS)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        with _enforce_deadline(request):
            await self._acquire_semaphore()
            try:
                body = bytearray()
                async with self._pool.stream(**_convert_request(request)) as response:
                    async for chunk in response.aiter_stream():
                        _append_chunk(body, chunk)
                return _convert_response(response, body)
            finally:
                self._semaphore.release()

    async def aclose(self) -> None:
        await self._pool.aclose()

    async def _acquire_semaphore(self) -> None:
        timeout = get_remaining_seconds() if self._semaphore.locked() else None
        try:
            await asyncio.wait_for(self._semaphore.acquire(), timeout)
        except TimeoutError:
            raise httpx.PoolTimeout(_POOL_TIMEOUT_MESSAGE) from None


def _build_pool_options(
    base_url: str, backend_class: type[DeadlineBackend | AsyncDeadlineBackend]
) -> dict[str, Any]:
    url = httpx.URL(base_url)
    return {
        "ssl_context": httpx.create_ssl_context(trust_env=False) if url.scheme == "https" else None,
        "max_connections": None,
        "keepalive_expiry": _KEEPALIVE_SECONDS,
        "network_backend": backend_class(HostResolver(url.raw_host.decode())),
    }


@contextmanager
def _enforce_deadline(request: httpx.Request) -> Iterator[None]:
    """Set `DEADLINE` from the request's timeout, and raise network failures as httpx errors."""
    timeout = min(request.extensions["timeout"]["read"], _MAX_TIMEOUT_SECONDS)
    try:
        with DEADLINE.set(time.monotonic() + timeout):
            yield
    except httpcore.ConnectTimeout as error:
        raise httpx.ConnectTimeout(str(error) or "timed out") from error
    except httpcore.ConnectError as error:
        raise httpx.ConnectError(str(error) or type(error).__name__) from error
    except (httpcore.TimeoutException, TimeoutError) as error:
        raise httpx.TimeoutException(str(error) or "timed out") from error
    except (httpcore.NetworkError, httpcore.ProtocolError, OSError) as error:
        raise httpx.TransportError(str(error) or type(error).__name__) from error


def _convert_request(request: httpx.Request) -> dict[str, Any]:
    url = request.url
    return {
        "method": request.method,
        "url": httpcore.URL(
            scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path
        ),
        "headers": request.headers.raw,
        "content": request.content,
    }


def _append_chunk(body: bytearray, chunk: bytes) -> None:
    body.extend(chunk)
    if len(body) > limits.MAX_BULK_BODY_BYTES:
        raise httpx.TransportError(f"the response exceeds {limits.MAX_BULK_BODY_BYTES} bytes")


def _convert_response(response: httpcore.Response, body: bytearray) -> httpx.Response:
    return httpx.Response(
        response.status,
        headers=response.headers,
        stream=httpx.ByteStream(bytes(body)),
        extensions=response.extensions,
    )
