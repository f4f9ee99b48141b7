"""The command that keeps a store fresh unattended."""

import sys
from typing import TYPE_CHECKING

from lookalike.cli.options import Argument, with_settings
from lookalike.cli.output import print_json, print_table, say
from lookalike.settings import Settings
from lookalike.settings.schedule import ScheduleSettings

if TYPE_CHECKING:
    from lookalike.schedule.serving import Scheduled


@with_settings(Argument("catalogue"), "store", ScheduleSettings)
def schedule(settings: Settings) -> None:
    """Run the nightly reindex, backfills, pruning and rollouts from the settings file, until stopped."""
    from lookalike.schedule import serving

    def report(scheduled: Scheduled) -> None:
        if settings.json_output:
            print_json(scheduled)
        else:
            _print_scheduled(scheduled)
        sys.stdout.flush()

    serving.schedule(settings, report)


def _print_scheduled(scheduled: Scheduled) -> None:
    print_table(scheduled.deployments.items(), ["DEPLOYMENT", "RUNS"])
    say()
    say(f"Other commands reach this Prefect server with PREFECT_API_URL={scheduled.api_url}")
    if scheduled.login_file:
        say(f"Its login, for the web interface and for PREFECT_API_AUTH_STRING, is in {scheduled.login_file}")
    say("Alerts go to the webhook." if scheduled.alerts else "No alerts will be sent. Set alert_webhook to get them.")
    say(f"The workers of {scheduled.work_pool} take the runs." if scheduled.work_pool else "Serving. Ctrl-C stops.")
