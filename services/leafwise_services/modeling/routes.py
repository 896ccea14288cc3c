"""The routes and the factory of the modeling service."""

from collections.abc import Callable
from secrets import token_hex

from leafwise.core import limits
from leafwise.core.errors import BadInput
from leafwise.experiment import Experiment, PartialSpec
from leafwise_services.contracts.import_records import ImportChunk, ImportResponse
from leafwise_services.contracts.ports import EventLog, PolicyStore
from leafwise_services.ledger import Ledger
from leafwise_services.modeling.budget_monitor import BudgetMonitor
from leafwise_services.modeling.experiment_manager import ExperimentManager
from leafwise_services.modeling.importer import CountImporter
from leafwise_services.modeling.publisher import PolicyPublisher
from leafwise_services.modeling.schemas import ExperimentStatus, RollbackRequest
from leafwise_services.runtime.clock import Clock
from leafwise_services.runtime.periodic_task import PeriodicTask
from leafwise_services.web.request_body import BodyParser
from leafwise_services.web.routing import (
    EXPERIMENT_PATH,
    READ_ACCESS,
    AccessRule,
    BodyRoute,
    FastApiRoute,
    Route,
    Service,
    create_threaded_handler,
)

_GUARDRAIL_POLL_SECONDS = 1.0
_POLL_INTERVAL_SECONDS = 0.25
_DASHBOARD_CONTROL_ACCESS = AccessRule(("admin",), key_location="cookie")
_IMPORT_PARSER = BodyParser(ImportChunk, ImportChunk.model_fields)
_ROLLBACK_PARSER = BodyParser(RollbackRequest, RollbackRequest.model_fields)


def create_modeling_service(
    log: EventLog,
    store: PolicyStore,
    ledger: Ledger,
    clock: Clock,
    generate_salt: Callable[[], str] = token_hex,
    *,
    recover_first: bool = False,
) -> Service:
    """Build the service, without starting its background tasks.

    Args:
        generate_salt: Returns the hash salt of a new experiment.
        recover_first: Recover `store` from `log` before returning, so that no allocator in this
            process reads an empty store.
    """
    publisher = PolicyPublisher(log, store, ledger)
    if recover_first:
        ledger.consume_log()
        publisher.recover_store()
    budget_monitor = BudgetMonitor(ledger, store, clock)
    manager = ExperimentManager(ledger, publisher, budget_monitor, clock, generate_salt)
    tasks = [
        PeriodicTask("closing batches", manager.close_due_batches, _POLL_INTERVAL_SECONDS),
        PeriodicTask(
            "watching budgets",
            lambda: budget_monitor.publish_spend_snapshots(manager.record_spend),
            _POLL_INTERVAL_SECONDS,
        ),
        PeriodicTask("checking guardrails", manager.enforce_guardrails, _GUARDRAIL_POLL_SECONDS),
    ]

    def get_health_issues() -> list[str]:
        return [issue for task in tasks for issue in task.get_health_issues()]

    routes = _create_routes(manager, CountImporter(log, ledger, clock))
    return Service("modeling", get_health_issues, manager.collect_metrics, tasks, routes)


def _create_routes(manager: ExperimentManager, importer: CountImporter) -> list[Route]:
    def apply_spec(name: str, body: bytes) -> ExperimentStatus:
        stated = PartialSpec.parse(body, name)
        if stated.name != name:
            raise BadInput(f"name: the spec says {stated.name!r} and the URL says {name!r}")
        return manager.apply_spec(stated)

    def roll_back_policy(name: str, body: bytes) -> ExperimentStatus:
        return manager.roll_back_policy(name, _ROLLBACK_PARSER.parse(body or b"{}").batch)

    def import_chunk(name: str, body: bytes) -> ImportResponse:
        return importer.import_chunk(name, _IMPORT_PARSER.parse(body))

    def pause_experiment(name: str) -> ExperimentStatus:
        """Assign the control offer, or no offer, until resumed."""
        return manager.set_paused(name, True)

    def resume_experiment(name: str) -> ExperimentStatus:
        return manager.set_paused(name, False)

    return [
        FastApiRoute(
            "GET",
            "/v1/experiments",
            manager.list_statuses,
            "experiments_v1_experiments_get",
            READ_ACCESS,
        ),
        FastApiRoute(
            "GET",
            EXPERIMENT_PATH,
            manager.get_status,
            "status_v1_experiments__name__get",
            READ_ACCESS,
        ),
        FastApiRoute(
            "POST",
            f"{EXPERIMENT_PATH}/close-batch",
            manager.close_batch,
            "close_batch_v1_experiments__name__close_batch_post",
            _DASHBOARD_CONTROL_ACCESS,
        ),
        FastApiRoute(
            "POST",
            f"{EXPERIMENT_PATH}/pause",
            pause_experiment,
            "pause_v1_experiments__name__pause_post",
            _DASHBOARD_CONTROL_ACCESS,
        ),
        FastApiRoute(
            "POST",
            f"{EXPERIMENT_PATH}/resume",
            resume_experiment,
            "resume_v1_experiments__name__resume_post",
            _DASHBOARD_CONTROL_ACCESS,
        ),
        FastApiRoute(
            "POST",
            f"{EXPERIMENT_PATH}/stop",
            manager.stop_experiment,
            "stop_v1_experiments__name__stop_post",
        ),
        FastApiRoute(
            "GET",
            f"{EXPERIMENT_PATH}/history",
            manager.get_history,
            "history_v1_experiments__name__history_get",
            READ_ACCESS,
        ),
        BodyRoute(
            "PUT",
            EXPERIMENT_PATH,
            "Create or edit an experiment, from JSON or YAML",
            create_threaded_handler(apply_spec),
            Experiment,
            ExperimentStatus,
        ),
        BodyRoute(
            "POST",
            f"{EXPERIMENT_PATH}/rollback",
            "Serve an earlier batch's policy until the next refit",
            create_threaded_handler(roll_back_policy),
            RollbackRequest,
            ExperimentStatus,
        ),
        BodyRoute(
            "POST",
            f"{EXPERIMENT_PATH}/imports",
            "Import one chunk of a file's counts, as `leafwise import` sends it",
            create_threaded_handler(import_chunk),
            ImportChunk,
            ImportResponse,
            limits.MAX_BULK_BODY_BYTES // 2,  # the chunk becomes one log record
        ),
    ]
