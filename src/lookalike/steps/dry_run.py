"""What a run would do, found without writing to the store or loading a model."""

from lookalike.files import storage
from lookalike.files.locations import join
from lookalike.records.manifest import ITEMS_FILE
from lookalike.records.summary import PlanSummary
from lookalike.settings import Settings
from lookalike.steps.job import Job
from lookalike.steps.planning import Request, plan_run
from lookalike.store import versions


def dry_run(settings: Settings, request: Request) -> PlanSummary:
    with Job(settings, read_only=True) as job, job.connect() as db:
        plan = plan_run(job, request)
        listed = db.read_parquet(str(plan.listing.path)).select("id")
        live = listed.limit(0)
        if job.live:
            location = join(versions.folder_of(job.store, job.live.version), ITEMS_FILE)
            live = db.read_parquet(str(storage.local_copy(location, job.scratch()))).select("id")
        return PlanSummary(
            status="planned",
            model=plan.model.fingerprint if plan.model else None,
            listed=plan.listing.count,
            images=plan.pending.count if plan.pending else plan.new_vectors,
            bytes=plan.pending.bytes if plan.pending else plan.new_vectors * 2 * (plan.listing.dim or 0),
            added=len(listed.except_(live)),
            removed=len(live.except_(listed)),
        )
