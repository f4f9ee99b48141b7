"""Put a store's flows on a Prefect server, then run them here or leave them to a work pool."""

import asyncio
import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.runner import Runner
from prefect.settings import get_current_settings

from lookalike.errors import LookalikeError, UsageError
from lookalike.files.locations import is_http, redact
from lookalike.flows.schedule_automations import apply_automations
from lookalike.flows.schedule_deployments import deployment_name, job_variables, plan_deployments, split_settings
from lookalike.flows.schedule_server import local_server
from lookalike.settings import Settings


@dataclass(frozen=True)
class Scheduled:
    api_url: str
    work_pool: str | None
    alerts: bool
    deployments: dict[str, str]
    """When each runs, by its full name."""


def schedule(settings: Settings, on_ready: Callable[[Scheduled], None] = lambda scheduled: None) -> None:
    """Create or update the deployments. Without a work pool, go on to serve them until interrupted."""
    deployments = plan_deployments(settings)
    configured = get_current_settings().api.url
    if settings.work_pool and not configured:
        raise UsageError("A work pool needs a Prefect server that outlives this command. Set PREFECT_API_URL to one.")
    if settings.alert_webhook and not is_http(settings.alert_webhook.get_secret_value()):
        raise UsageError("alert_webhook: expected a URL that starts with https:// or http://.")

    with nullcontext() if configured else local_server(settings.server_port), get_client(sync_client=True) as client:
        api_url = redact(str(get_current_settings().api.url))
        if client.api_healthcheck():
            raise LookalikeError(f"No Prefect server answers at {api_url}. Start it, or unset PREFECT_API_URL.")
        # Schedules stay active through a restart, so that a night missed meanwhile is made up for, once.
        runner = Runner(deployment_name(settings), limit=None, pause_on_shutdown=False)
        if settings.work_pool:
            _hand_over(client, deployments, settings.work_pool, settings)
        else:
            os.environ.update(split_settings(settings)[1])
            for deployment in deployments:
                runner.add_deployment(deployment)
        apply_automations(client, deployment_name(settings), settings.alert_webhook)

        when = {deployment.full_name: _when(deployment) for deployment in deployments}
        on_ready(Scheduled(api_url, settings.work_pool, settings.alert_webhook is not None, when))
        if not settings.work_pool:
            asyncio.run(runner.start())


def _hand_over(client: SyncPrefectClient, deployments: list[RunnerDeployment], pool: str, settings: Settings) -> None:
    try:
        client.read_work_pool(pool)
    except ObjectNotFound:
        raise UsageError(f"The server has no work pool {pool!r}. Make one with `prefect work-pool create`.") from None
    variables = job_variables(settings)
    for deployment in deployments:
        deployment.job_variables = variables
        deployment.apply(work_pool_name=pool)


def _when(deployment: RunnerDeployment) -> str:
    timed = [f"{each.schedule.cron} ({each.schedule.timezone})" for each in deployment.schedules or ()]
    return ", ".join(timed) or ("when a model is ready" if deployment.triggers else "by hand")
