"""The clients against servers that stall for 30 seconds, or that send malformed responses."""

import asyncio
import math
import socket
import ssl
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import certifi
import pytest
import trustme

import leafwise
from leafwise.client import event_queue, fallback_queue, transport
from support.polling import wait_until
from support.slow_server import (
    STALL_SECONDS,
    build_response,
    create_response_handler,
    read_slowly,
    run_server,
    send_body_slowly,
    send_handshake_slowly,
    send_headers_slowly,
)

DEADLINE_SECONDS = 0.15
PROBLEM_CONTENT_TYPE = "application/problem+json"
respond_normally = create_response_handler(build_response())


@contextmanager
def assert_duration_below(seconds=5):
    start_time = time.monotonic()
    yield
    assert time.monotonic() - start_time < seconds


@contextmanager
def open_sync_client(url, deadline):
    with leafwise.Client(url, deadline=deadline) as client, ThreadPoolExecutor(20) as executor:

        def decide(context=None, count=1):
            contexts = [context] * count
            return list(executor.map(lambda c: client.decide("x", c, fallback="plain"), contexts))

        yield decide


@contextmanager
def open_async_client(url, deadline):
    client = leafwise.AsyncClient(url, deadline=deadline)

    async def decide_concurrently(context, count):
        calls = (client.decide("x", context, fallback="plain") for _ in range(count))
        return await asyncio.gather(*calls)

    with asyncio.Runner() as runner:
        yield lambda context=None, count=1: runner.run(decide_concurrently(context, count))
        runner.run(client.close())


@pytest.fixture(params=[open_sync_client, open_async_client], ids=["sync", "async"])
def open_client(request, monkeypatch):
    """A context manager that yields a function to make `count` concurrent decisions.

    It sends no fallback event, so that a server's connections are those of the decisions.
    """
    monkeypatch.setattr(fallback_queue.FallbackQueue, "put", lambda *_: None)
    return request.param


@pytest.fixture
def ssl_context(tmp_path, monkeypatch):
    """A server TLS context, with a certificate for localhost that the clients trust."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setattr(certifi, "where", lambda: str(tmp_path / "ca.pem"))
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("localhost").configure_cert(context)
    return context


def get_offers(decisions):
    assert all(decision.fallback == (decision.offer == "plain") for decision in decisions)
    return {decision.offer for decision in decisions}


def get_client_threads():
    names = ("leafwise events", "leafwise resolver", "leafwise flush")
    return {thread for thread in threading.enumerate() if thread.name in names}


def build_address_records(*addresses):
    return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (address, 0)) for address in addresses]


def patch_name_lookup(monkeypatch, get_records):
    """Resolve `service.test` with `get_records`, and IP addresses as usual."""
    getaddrinfo = socket.getaddrinfo

    def resolve(host, *arguments, **options):
        if host in ("service.test", b"service.test"):
            return get_records()
        return getaddrinfo(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)


@pytest.mark.parametrize(
    ("handler", "scheme"),
    [(send_body_slowly, "http"), (send_headers_slowly, "http"), (send_handshake_slowly, "https")],
)
def test_slow_response_times_out_and_closes_socket(open_client, handler, scheme):
    with (
        run_server(handler) as server,
        open_client(f"{scheme}://127.0.0.1:{server.port}", DEADLINE_SECONDS) as decide,
    ):
        with assert_duration_below():
            assert get_offers(decide()) == {"plain"}
        wait_until(lambda: not server.peers, 5)


def test_write_to_slow_reader_times_out(open_client):
    context = {"padding": "x" * 20_000_000}  # takes the server 15 seconds
    with run_server(read_slowly) as server, open_client(server.url, 1) as decide:
        with assert_duration_below():
            assert get_offers(decide(context)) == {"plain"}
        wait_until(lambda: server.accepted_count == 1, 5)


def test_retries_share_one_deadline(open_client):
    def disconnect_after_delay(peer):
        peer.read_request()
        peer.stopped.wait(0.3)

    with run_server(disconnect_after_delay) as server, open_client(server.url, 0.5) as decide:
        assert get_offers(decide()) == {"plain"}
        assert server.accepted_count <= 2


def test_tls_verifies_host_name_and_enforces_deadline(open_client, ssl_context):
    with run_server(respond_normally, ssl_context) as server:
        url = f"https://localhost:{server.port}"
        with open_client(url, math.inf) as decide:
            assert get_offers(decide() + decide()) == {"served"}
        assert server.accepted_count == 1
        with open_client(server.url, 10) as decide:
            assert get_offers(decide()) == {"plain"}
        server.handler = send_body_slowly
        with open_client(url, DEADLINE_SECONDS) as decide, assert_duration_below():
            assert get_offers(decide()) == {"plain"}


def test_pool_wait_times_out_and_pool_recovers(open_client, monkeypatch):
    monkeypatch.setattr(transport, "MAX_CONNECTIONS", 1)
    with run_server(send_body_slowly) as server, open_client(server.url, 0.5) as decide:
        with assert_duration_below():
            assert get_offers(decide(count=20)) == {"plain"}
        server.handler = respond_normally
        wait_until(lambda: get_offers(decide(count=5)) == {"served"}, 10)
        wait_until(lambda: len(server.peers) == 1, 5)


def test_stalled_lookup_uses_one_thread_and_caches_result(open_client, monkeypatch):
    released, lookup_threads = threading.Event(), []

    def get_records_late():
        lookup_threads.append(threading.current_thread())
        released.wait(STALL_SECONDS)
        return build_address_records("127.0.0.1")

    patch_name_lookup(monkeypatch, get_records_late)
    with (
        run_server(respond_normally) as server,
        open_client(f"http://service.test:{server.port}", 0.5) as decide,
    ):
        with assert_duration_below():
            assert get_offers(decide(count=10)) == {"plain"}
        [lookup_thread] = lookup_threads
        assert lookup_thread.daemon
        released.set()
        lookup_thread.join()
        released.clear()
        assert get_offers(decide()) == {"served"}


def test_resolver_retries_and_tries_every_address(open_client, monkeypatch):
    failures = [socket.gaierror("temporary failure")]

    def get_records_after_one_failure():
        if failures:
            raise failures.pop()
        return build_address_records("::1", "127.0.0.1")

    patch_name_lookup(monkeypatch, get_records_after_one_failure)
    with (
        run_server(respond_normally) as server,
        open_client(f"http://service.test:{server.port}", 10) as decide,
    ):
        assert get_offers(decide()) == {"served"}


def test_connect_to_unresponsive_addresses_times_out(open_client, monkeypatch):
    patch_name_lookup(monkeypatch, lambda: build_address_records(*["127.0.0.1"] * 120))
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as listener,
        socket.create_connection(listener.getsockname()),  # fills the backlog
        open_client(f"http://service.test:{listener.getsockname()[1]}", DEADLINE_SECONDS) as decide,
        assert_duration_below(),
    ):
        assert get_offers(decide()) == {"plain"}


MALFORMED_RESPONSES = {
    "problem is not JSON": build_response(b"<html>", 503, PROBLEM_CONTENT_TYPE),
    "problem has no detail": build_response(b"{}", 400, PROBLEM_CONTENT_TYPE),
    "problem is a list": build_response(b"[]", 500, PROBLEM_CONTENT_TYPE),
    "body is not UTF-8": build_response(b"\xff\xfe\xfd"),
    "body is too deep": build_response(b"[" * 500_000),
    "fields have wrong types": build_response(b'{"offer": 7, "rejected": [7]}'),
    "gzip is damaged": build_response(content_type="text/plain\r\ncontent-encoding: gzip"),
    "not HTTP": b"220 ready\r\n\r\n",
}


@pytest.mark.parametrize("case", MALFORMED_RESPONSES)
def test_malformed_response_returns_fallback(open_client, case):
    handler = create_response_handler(MALFORMED_RESPONSES[case])
    with run_server(handler) as server, open_client(server.url, 10) as decide:
        assert get_offers(decide()) == {"plain"}


def test_oversized_response_returns_fallback(open_client):
    handler = create_response_handler(build_response(b'{"offer": "served"}' + b" " * (9 << 20)))
    with run_server(handler) as server, open_client(server.url, 10) as decide:
        assert get_offers(decide()) == {"plain"}


def test_sender_retries_after_malformed_responses():
    responses = [build_response(), *MALFORMED_RESPONSES.values()]

    def send_next_response(peer):
        peer.read_request()
        peer.connection.sendall(responses.pop())

    with run_server(send_next_response) as server, leafwise.Client(server.url) as client:
        client.convert("u", "click")
        assert (client.flush(20), client.lost_events, responses) == (True, 0, [])


def test_sender_times_out_on_slow_response_and_stops_on_close(monkeypatch):
    monkeypatch.setattr(event_queue, "_SEND_TIMEOUT_SECONDS", 0.5)
    earlier_threads = get_client_threads()
    with run_server(send_body_slowly) as server:
        with leafwise.Client(server.url) as client:
            client.convert("u", "click")
            wait_until(lambda: server.accepted_count)
            with assert_duration_below():
                assert not client.flush(0.1)
            server.handler = respond_normally
            assert client.flush(10)
        wait_until(lambda: not server.peers and get_client_threads() <= earlier_threads, 5)


def test_sender_shrinks_batch_after_timeout(monkeypatch):
    monkeypatch.setattr(event_queue, "_SEND_TIMEOUT_SECONDS", 0.25)

    def accept_small_batches(peer):
        while len(peer.read_request().splitlines()) <= 4:
            peer.connection.sendall(build_response())
        peer.stopped.wait(STALL_SECONDS)

    with run_server(accept_small_batches) as server, leafwise.Client(server.url) as client:
        for unit_id in range(8):
            client.convert(unit_id, "click")
        assert client.flush(10)


def test_process_exit_waits_while_batches_are_acknowledged():
    received = []

    def acknowledge_slowly(peer):
        while body := peer.read_request():
            peer.stopped.wait(0.25)
            received.extend(body.splitlines())
            peer.connection.sendall(build_response())

    with run_server(acknowledge_slowly) as server:
        code = (
            "import leafwise; from leafwise.client import event_queue; "
            "event_queue.FLUSH_TIMEOUT_SECONDS, event_queue._MAX_BATCH_SIZE = 2, 1; "
            f"client = leafwise.Client({server.url!r}); "
            "[client.convert(unit_id, 'click') for unit_id in range(16)]"
        )
        subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
    assert len(set(received)) == 16


def test_async_flush_bypasses_busy_executor():
    async def flush_with_busy_executor(server):
        loop, released = asyncio.get_running_loop(), threading.Event()
        loop.set_default_executor(ThreadPoolExecutor(1))
        loop.run_in_executor(None, released.wait, STALL_SECONDS)
        async with leafwise.AsyncClient(server.url) as client:
            await client.convert("u", "click")
            assert await client.flush(10)
        released.set()

    with run_server(respond_normally) as server, assert_duration_below():
        asyncio.run(flush_with_busy_executor(server))


def test_close_and_exit_time_out_on_slow_server():
    with run_server(send_body_slowly) as server, assert_duration_below(STALL_SECONDS / 2):
        code = (
            "import leafwise; from leafwise.client import event_queue;"
            "event_queue.FLUSH_TIMEOUT_SECONDS = 0.5;"
            f"client = leafwise.Client('http://localhost:{server.port}');"
            "client.convert('u', 'click'); client.close()"
        )
        process = subprocess.run(
            [sys.executable, "-c", code], capture_output=True, text=True, check=True, timeout=60
        )
    assert "1 events were never sent" in process.stderr


def test_host_name_resolves_during_process_exit():
    with run_server(respond_normally) as server:
        code = f"import leafwise; leafwise.Client('http://localhost:{server.port}').convert(7, 'a')"
        process = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=60)
        assert (process.stderr, server.accepted_count) == (b"", 1)
