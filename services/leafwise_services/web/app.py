"""The ASGI application for any set of services, with its health routes and OpenAPI document."""

import logging
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from typing import Any, Literal

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, TypeAdapter
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, PlainTextResponse

from leafwise.core.errors import LeafwiseError, UnavailableError
from leafwise_services.runtime.metrics import MetricName, MetricSample, MetricsCollector
from leafwise_services.web.auth import Authorizer
from leafwise_services.web.middleware import DispatchMiddleware
from leafwise_services.web.problem_details import (
    ProblemDetails,
    build_error_response,
    build_problem_response,
    reject_unknown_route,
)
from leafwise_services.web.routing import (
    PUBLIC_ACCESS,
    READ_ACCESS,
    BodyRoute,
    FastApiRoute,
    Route,
    Service,
)

_log = logging.getLogger(__name__)

PROBLEM_RESPONSE_SCHEMA = {
    "description": "A problem document",
    "content": {"application/problem+json": {"schema": ProblemDetails.model_json_schema()}},
}


def _extend_openapi_document(document: dict[str, Any], routes: Sequence[Route]) -> dict[str, Any]:
    """Add the body routes, and each route's scopes, to the `document` that FastAPI generated."""
    body_routes = [route for route in routes if isinstance(route, BodyRoute)]
    models = {
        model
        for route in body_routes
        for model in (route.request_model, route.response_model)
        if model
    }
    schemas, definitions = TypeAdapter.json_schemas(
        [(model, "validation", TypeAdapter(model)) for model in sorted(models, key=str)],
        ref_template="#/components/schemas/{model}",
    )
    components = document.setdefault("components", {})
    components.setdefault("schemas", {}).update(definitions.get("$defs", {}))
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}

    def describe_content(model: Any) -> dict[str, Any]:
        if model is None:
            return {}
        return {"content": {"application/json": {"schema": schemas[model, "validation"]}}}

    for route in body_routes:
        request_fields = {}
        if route.request_model:
            request_fields["requestBody"] = {
                "required": True,
                **describe_content(route.request_model),
            }
        document["paths"].setdefault(route.path, {})[route.method.lower()] = request_fields | {
            "summary": route.summary,
            "parameters": _describe_parameters(route),
            "responses": {
                "200": {"description": "Done", **describe_content(route.response_model)},
                "default": PROBLEM_RESPONSE_SCHEMA,
            },
        }
    for described_route in routes:
        operation = document["paths"][described_route.path][described_route.method.lower()]
        operation["security"] = [{"key": [scope]} for scope in described_route.access_rule.scopes]
    return document


def _describe_parameters(route: BodyRoute) -> list[dict[str, Any]]:
    schema = {"schema": {"type": "string"}}
    parameters: list[dict[str, Any]] = []
    if "{name}" in route.path:
        parameters.append({"name": "name", "in": "path", "required": True, **schema})
    query_fields = route.query_model.model_fields if route.query_model else {}
    for name, field in query_fields.items():
        parameters.append({"name": name, "in": "query", "required": field.is_required(), **schema})
    return parameters


class HealthResponse(BaseModel):
    status: Literal["ok", "degraded"]
    problems: list[str]


def create_metrics(services: Sequence[Service]) -> MetricsCollector:
    """Create a collector of the metrics and the readiness of `services`."""
    return MetricsCollector(
        {service.name: partial(_collect_service_metrics, service) for service in services}
    )


def create_app(
    services: Sequence[Service], authorizer: Authorizer, metrics: MetricsCollector
) -> DispatchMiddleware:
    """Serve the routes of `services`, and the routes for health, metrics and OpenAPI."""
    app = FastAPI(
        title="leafwise",
        version=version("leafwise"),
        openapi_url=None,  # served below, with an access rule; also disables FastAPI's doc pages
        responses={"default": PROBLEM_RESPONSE_SCHEMA},
    )
    for error_type in (LeafwiseError, OSError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(error_type, _handle_exception)

    routes = [route for service in services for route in service.routes]
    routes += _create_monitoring_routes(services, authorizer, metrics)
    for route in routes:
        if isinstance(route, FastApiRoute):
            app.add_api_route(
                route.path,
                route.handler,
                methods=[route.method],
                operation_id=route.operation_id,
                response_model=route.response_model,
                response_class=route.response_class,
            )

    async def get_openapi_document(request: Request) -> Response:
        return JSONResponse(_extend_openapi_document(app.openapi(), routes))

    openapi_route = FastApiRoute(
        "GET", "/openapi.json", get_openapi_document, "openapi", PUBLIC_ACCESS
    )
    app.add_route(openapi_route.path, get_openapi_document, include_in_schema=False)
    return DispatchMiddleware(app, [*routes, openapi_route], authorizer, metrics.request_latency)


def _create_monitoring_routes(
    services: Sequence[Service], authorizer: Authorizer, metrics: MetricsCollector
) -> list[FastApiRoute]:
    def list_health_issues(request: Request) -> list[str]:
        """List the issues. Their causes name brokers and files, so require the `read` scope."""
        issues = [
            (service.name, issue) for service in services for issue in service.get_health_issues()
        ]
        issues += [("keys", issue) for issue in authorizer.key_store.get_health_issues()]
        can_read = "read" in request.scope["leafwise.scopes"]
        return [
            f"{name}: {cause if can_read else 'a read key shows why'}" for name, cause in issues
        ]

    async def get_health(request: Request) -> HealthResponse:
        """Liveness: 200 while the process runs, even if it is degraded."""
        issues = list_health_issues(request)
        return HealthResponse(status="degraded" if issues else "ok", problems=issues)

    async def get_readiness(request: Request) -> HealthResponse:
        """Readiness: 503, with the causes, if the process is degraded."""
        if issues := list_health_issues(request):
            raise UnavailableError("degraded: " + "; ".join(issues))
        return HealthResponse(status="ok", problems=[])

    def get_metrics() -> Response:
        """Return the metrics in Prometheus's text format."""
        return Response(metrics.render_text(), media_type="text/plain; version=0.0.4")

    return [
        FastApiRoute("GET", "/healthz", get_health, "health_healthz_get", PUBLIC_ACCESS),
        FastApiRoute("GET", "/readyz", get_readiness, "readiness_readyz_get", PUBLIC_ACCESS),
        FastApiRoute(
            "GET",
            "/metrics",
            get_metrics,
            "prometheus_metrics_get",
            READ_ACCESS,
            response_class=PlainTextResponse,
        ),
    ]


def _collect_service_metrics(service: Service) -> list[MetricSample]:
    return [
        MetricSample(MetricName.READY, not service.get_health_issues()),
        *service.collect_metrics(),
    ]


async def _handle_exception(request: Request, error: Exception) -> Response:
    if isinstance(error, LeafwiseError):
        return build_error_response(error)
    if isinstance(error, RequestValidationError):
        return build_problem_response(
            422, "; ".join(f"{item['loc'][-1]}: {item['msg']}" for item in error.errors())
        )
    if isinstance(error, OSError):
        _log.error("%s %s failed: %s", request.method, request.url.path, error)
        return build_problem_response(503, f"a file operation failed: {error.strerror or error}")
    if isinstance(error, HTTPException):
        response = reject_unknown_route(error.status_code, request.method, request.url.path)
        response.headers.update(error.headers or {})
        return response
    return build_problem_response(500, "the service's log has the cause")
