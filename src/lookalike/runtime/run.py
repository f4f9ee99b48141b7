"""One run of a flow, and its attempts."""

from collections.abc import Callable
from contextlib import AbstractContextManager, closing

from lookalike.gate.verifying import ImagesChangedError
from lookalike.history.recording import Recording, job_name, recorded
from lookalike.plan.ledger import Ledgers, open_ledgers
from lookalike.plan.shards import EmbedStats
from lookalike.progress import log
from lookalike.records.summary import CandidateRefusedError
from lookalike.records.unfetched import Unfetched
from lookalike.runtime.announcing import announce
from lookalike.runtime.executor import Executor, executor_for
from lookalike.settings import Settings
from lookalike.store.parts import PartGoneError
from lookalike.store.releases import LostRaceError
from lookalike.store.store import Store

_RACES = 3
_PARTS_GONE = 50


class Run:
    """Only flows and tasks see it. They hand on the pieces that a function needs."""

    ledgers: Ledgers
    """With the workspace and the snapshot, these are new in each attempt. All else carries over."""

    def __init__(self, settings: Settings, executor: Executor, recording: Recording) -> None:
        self.settings, self.executor, self.recording = settings, executor, recording
        self.stats = EmbedStats()
        """Of the catalogue's images under the candidate's model."""
        self.unfetched = Unfetched()
        self.changed: list[str] = []
        """URIs that the gate found to have changed since they were embedded."""

    def timed(self, stage: str) -> AbstractContextManager[None]:
        return self.ledgers.workspace.stopwatch(stage)

    def rest(self) -> None:
        """Free the model and the ledgers, whose memory what follows needs."""
        self.executor.rest()
        self.ledgers.close()


def attempt[T](settings: Settings, name: str, job: Callable[[Run], T]) -> T:
    """Do `job`, and again while a rival, a damaged part or a changed image overtakes its plan. Vectors carry over.

    However it ends, the store has one record of it, under `name`.
    """
    store = Store(settings.location("store"), writable=True)
    damage = list[str]()
    tries_left = {LostRaceError: _RACES, PartGoneError: _PARTS_GONE}
    with recorded(store, job_name(name, settings.sample)) as recording, closing(executor_for(settings)) as executor:
        run = Run(settings, executor, recording)
        while True:
            try:
                with open_ledgers(settings, store) as run.ledgers:
                    run.ledgers.snapshot.damage = damage
                    result = job(run)
                recording.note(result)
                return result
            except ImagesChangedError as error:
                run.changed = error.uris
            except (LostRaceError, PartGoneError) as error:
                kind = LostRaceError if isinstance(error, LostRaceError) else PartGoneError
                tries_left[kind] -= 1
                if not tries_left[kind]:
                    raise
                log.info("The store changed under this run, so it is planning again")
            except CandidateRefusedError as refusal:
                announce(store, refusal.summary, str(refusal))
                raise
