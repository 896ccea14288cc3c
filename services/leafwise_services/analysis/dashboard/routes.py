"""The dashboard's routes."""

import asyncio
import logging
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any
from urllib.parse import parse_qs

from fastapi import Request
from fastapi.responses import HTMLResponse, RedirectResponse, Response
from markupsafe import Markup

from leafwise.core.errors import LeafwiseError, NotFoundError, UnavailableError
from leafwise_services.analysis.dashboard import rendering
from leafwise_services.analysis.dashboard.view_model import ReportViewModel
from leafwise_services.analysis.report_cache import ReportCache, ReportState
from leafwise_services.analysis.reporter import LARGE_ROW_COUNT, ReportVersion
from leafwise_services.contracts.event_records import POLICIES_TOPIC
from leafwise_services.contracts.policy_records import (
    HistoryEntry,
    PolicyVersion,
    filter_readable_versions,
    get_policy_version,
)
from leafwise_services.ledger import Ledger
from leafwise_services.ledger.batch_progress import BatchCounts
from leafwise_services.runtime.clock import Clock
from leafwise_services.web.auth import KEY_COOKIE_NAME
from leafwise_services.web.routing import (
    EXPERIMENT_PAGE_PATH,
    PUBLIC_ACCESS,
    SIGN_IN_PATH,
    AccessRule,
    BodyRoute,
    FastApiRoute,
    RequestContext,
    Route,
)

_log = logging.getLogger(__name__)

_REPORT_TIMEOUT_SECONDS = 0.5
_FIRST_REPORT_TIMEOUT_SECONDS = 20.0  # only for a small experiment
_PROGRESS_TIMEOUT_SECONDS = 0.5
_PROGRESS_COOLDOWN_FACTOR = 9.0  # times the query's duration
_MAX_HISTORY_ENTRIES = 30
_PAGE_ACCESS = AccessRule(("read",), key_location="cookie")
_PAGE_HEADERS = {
    "content-security-policy": f"{rendering.CONTENT_SECURITY_POLICY}; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}


@dataclass
class _RenderedReport:
    """A report version, rendered at most once."""

    report_version: ReportVersion

    @cached_property
    def view_model(self) -> ReportViewModel:
        return ReportViewModel(
            self.report_version.report, self.report_version.policy_version.policy
        )

    @cached_property
    def findings_html(self) -> Markup:
        return rendering.render_findings(self.view_model, rejected=self.report_version.rejected)


class _ProgressCache:
    """Unit counts of all open batches, from one shared query. Call it only on the event loop."""

    def __init__(self, ledger: Ledger, clock: Clock) -> None:
        self._ledger = ledger
        self._clock = clock
        self._counts: dict[tuple[str, int], BatchCounts] = {}
        self._task: asyncio.Task[None] | None = None
        self._cooldown_until = 0.0

    async def get_counts(self) -> dict[tuple[str, int], BatchCounts]:
        """Return counts by experiment and batch, or the previous result if the query is slow."""
        is_idle = self._task is None or self._task.done()
        if is_idle and time.monotonic() >= self._cooldown_until:
            self._task = asyncio.create_task(asyncio.to_thread(self._count_units))
        if self._task:
            await asyncio.wait([self._task], timeout=_PROGRESS_TIMEOUT_SECONDS)
        return self._counts

    def _count_units(self) -> None:
        started_at = time.monotonic()
        policy_versions = filter_readable_versions(self._ledger.policy_versions)
        unfinished = [entry for entry in policy_versions.values() if not entry.policy.finished]
        with suppress(UnavailableError), self._ledger.open_snapshot() as snapshot:
            self._counts = snapshot.count_open_batches(unfinished, self._clock())
        now = time.monotonic()
        self._cooldown_until = now + _PROGRESS_COOLDOWN_FACTOR * (now - started_at)


class Dashboard:
    def __init__(self, ledger: Ledger, cache: ReportCache, clock: Clock) -> None:
        self._ledger = ledger
        self._cache = cache
        self._progress = _ProgressCache(ledger, clock)
        self._views: dict[str, _RenderedReport] = {}
        self._get_history_entry = lru_cache(4096)(self._read_history_entry)

    def create_routes(self) -> list[Route]:
        create_page_route = partial(FastApiRoute, "GET", response_class=HTMLResponse)
        return [
            create_page_route("/", self.get_index_page, "experiments__get", _PAGE_ACCESS),
            create_page_route(
                EXPERIMENT_PAGE_PATH,
                self.get_experiment_page,
                "experiment_experiments__name__get",
                _PAGE_ACCESS,
            ),
            create_page_route(
                SIGN_IN_PATH, self.get_sign_in_page, "sign_in_form_sign_in_get", PUBLIC_ACCESS
            ),
            BodyRoute(
                "POST",
                SIGN_IN_PATH,
                "Store a key in a cookie",
                _handle_sign_in,
                request_model=None,
                response_model=None,
                access_rule=PUBLIC_ACCESS,
            ),
        ]

    async def get_index_page(self, request: Request) -> Response:
        """Render the list of experiments."""
        policy_versions = await asyncio.to_thread(self._load_policy_versions)
        batch_counts = await self._progress.get_counts()
        states = {name: self._cache.get_state(name) for name in sorted(policy_versions)}

        def render_page() -> Response:
            rows = []
            for name, state in states.items():
                current = policy_versions[name]
                counts = batch_counts.get((name, current.record.batch))
                rows.append(self._render_row(current, state, counts))
            return _build_page_response("experiments", rows=rows, live=_get_live_context(request))

        response = await asyncio.to_thread(render_page)
        self._cache.refresh_in_background(states)
        return response

    async def get_experiment_page(self, request: Request, name: str) -> Response:
        """Render an experiment's page."""
        try:
            current = get_policy_version(await asyncio.to_thread(self._load_policy_versions), name)
        except NotFoundError as error:
            return _build_page_response(
                "not-found", 404, message=str(error), live=_get_live_context(request)
            )
        timeout_seconds = _REPORT_TIMEOUT_SECONDS
        if not self._cache.get_state(name).cached and await asyncio.to_thread(self._is_small, name):
            timeout_seconds = _FIRST_REPORT_TIMEOUT_SECONDS
        state = await self._cache.wait_for_state(name, timeout_seconds)
        return await asyncio.to_thread(
            self._render_experiment_page, current, state, _get_live_context(request)
        )

    async def get_sign_in_page(self, request: Request) -> Response:
        """Render the sign-in form, to which a browser without a key is redirected."""
        target = request.query_params.get("next", "/")
        return _build_page_response(
            "sign-in", target=target, has_failed=KEY_COOKIE_NAME in request.cookies, live=None
        )

    def _render_row(
        self, current: PolicyVersion, state: ReportState, counts: BatchCounts | None
    ) -> Markup:
        name, view = current.record.experiment, self._get_view(state)
        try:
            values = {"current": current, "counts": counts, "report_state": state}
            return Markup(
                rendering.render_template("row", name=name, view=view, failure=None, **values)
            )
        except Exception as error:
            return Markup(
                rendering.render_template("row", name=name, failure=_describe_failure(name, error))
            )

    def _render_experiment_page(
        self, current: PolicyVersion, state: ReportState, live: dict[str, Any]
    ) -> Response:
        name, last_sequence, view = (
            current.record.experiment,
            current.record.sequence,
            self._get_view(state),
        )
        try:
            sequences = range(last_sequence, max(last_sequence - _MAX_HISTORY_ENTRIES, -1), -1)
            entries = (self._get_history_entry(name, sequence) for sequence in sequences)
            changes = [entry for entry in entries if entry]
            details = {"current": current, "view": view, "changes": changes, "error": state.error}
            findings = view.findings_html if view else None
            return _build_page_response(
                "experiment", name=name, findings=findings, live=live | details
            )
        except Exception as error:
            return _build_page_response(
                "failed", name=name, failure=_describe_failure(name, error), live=live
            )

    def _get_view(self, state: ReportState) -> _RenderedReport | None:
        if state.cached is None:
            return None
        report_version = state.cached.report_version
        view = self._views.get(report_version.report.experiment)
        if view is None or view.report_version is not report_version:
            view = self._views[report_version.report.experiment] = _RenderedReport(report_version)
        return view

    def _load_policy_versions(self) -> dict[str, PolicyVersion]:
        with suppress(UnavailableError):
            self._ledger.consume_log([POLICIES_TOPIC], lock_timeout_seconds=0.1)
        return self._ledger.policy_versions

    def _is_small(self, name: str) -> bool:
        with self._ledger.open_snapshot() as snapshot:
            return snapshot.count_rows(name) < LARGE_ROW_COUNT

    def _read_history_entry(self, name: str, sequence: int) -> HistoryEntry | None:
        with self._ledger.open_snapshot() as snapshot:
            version = PolicyVersion.from_bytes(snapshot.get_policy_record(name, sequence))
        return HistoryEntry.from_policy_version(version) if version.is_readable else None


def _describe_failure(name: str, error: Exception) -> str:
    if isinstance(error, LeafwiseError):
        return str(error)
    message = f"rendering {name!r} failed: {type(error).__name__}: {error}"
    _log.error(message, exc_info=error)
    return message


async def _handle_sign_in(request: RequestContext) -> Response:
    """Store the key in a cookie, which the next request validates. An empty key signs out."""
    form = {name: values[0] for name, values in parse_qs(request.body.decode("latin-1")).items()}
    target, key = form.get("next", ""), re.sub(r"\W", "", form.get("key", ""), flags=re.ASCII)[:200]
    response = RedirectResponse(target if target.startswith("/experiments/") else "/", 303)
    if key:
        is_secure = request.headers.get(b"origin", b"").startswith(b"https:")
        response.set_cookie(
            KEY_COOKIE_NAME, key, httponly=True, samesite="strict", secure=is_secure
        )
    else:
        response.delete_cookie(KEY_COOKIE_NAME)
    return response


def _get_live_context(request: Request) -> dict[str, Any]:
    return {
        "url": str(request.base_url).rstrip("/"),
        "is_admin": "admin" in request.scope["leafwise.scopes"],
        "is_signed_in": KEY_COOKIE_NAME in request.cookies,
    }


def _build_page_response(template: str, status: int = 200, **values: object) -> Response:
    return HTMLResponse(rendering.render_template(template, **values), status, _PAGE_HEADERS)
