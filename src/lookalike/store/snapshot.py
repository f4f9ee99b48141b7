"""A store at one release, which is what an attempt at a job is planned against."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Self
from uuid import uuid4

from lookalike.errors import DamagedError
from lookalike.io import storage
from lookalike.progress import log
from lookalike.records.manifest import Manifest
from lookalike.store import checksums, versions
from lookalike.store.leases import Lease
from lookalike.store.releases import LostRaceError, Release
from lookalike.store.store import Store

_OVERTAKEN = "Photos were taken down during this run, so nothing was published. Vectors are kept; run it again."


class Snapshot:
    """Of a writable store, it also mends what it reads, and holds a lease. Workers are never given one."""

    def __init__(
        self, store: Store, scratch: Path, *, single_writer: bool = False, may_lack_live: bool = False
    ) -> None:
        self.store = store
        self.run_id = uuid4().hex
        self.work = store.at("runs", self.run_id)
        """Where workers find what the plan gives them."""
        self.damage: list[str] = []
        self._scratch, self._single_writer, self._may_lack_live = scratch, single_writer, may_lack_live
        self._lease: Lease | None = None
        self._live_files: dict[str, Path | None] = {}

    @cached_property
    def release(self) -> Release | None:
        """The last record when this was first asked."""
        if self.store.writable and self.store.mend_marker():
            self.note_damage("The store's marker was damaged, and is restored.")
        if not self.store.exists():
            return None
        self.hold()
        release = self.store.releases.latest()
        if release and self.store.writable and self.store.releases.mend(release):
            self.note_damage(f"Release {release.number} was damaged, and is restored.")
        return release

    @cached_property
    def live(self) -> Manifest | None:
        if not (self.release and self.release.live):
            return None
        manifest, is_sound = self.store.versions.recover_manifest(self.release.live)
        if manifest is None:
            lost = f"The manifest of the live version, {self.release.live}, is damaged, and so is its spare copy."
            if not self._may_lack_live:
                raise DamagedError(
                    f"{lost} Roll back; or reindex with --accept hold, and the store's --model and --queries, "
                    "to publish without a comparison."
                )
            self.note_damage(lost)
        elif self.store.writable:
            self.store.versions.write_manifest(manifest)
            if not is_sound:
                self.note_damage("The live version's manifest was damaged, and is restored.")
        return manifest

    @cached_property
    def taken_down(self) -> frozenset[bytes]:
        """The contents that were blocked when this was first asked."""
        return self.store.takedowns.hashes()

    def newly_taken_down(self) -> frozenset[bytes]:
        planned = self.taken_down
        return self.store.takedowns.hashes() - planned

    def save_version(self, folder: Path, manifest: Manifest) -> None:
        """Put a candidate in the store, or raise `LostRaceError` if it may hold a photo that was taken down since."""
        if not self.newly_taken_down():
            self.store.versions.save(folder, manifest)
            # `forget` blocks first and lists the versions afterwards, so if this misses it, it sees this version.
            if not self.newly_taken_down():
                return
        newer = self.store.releases.log(self.release.number if self.release else 0)
        if all(release.run_id != self.run_id for release in newer):  # Else this is a retry, and the version is live.
            self.store.versions.delete(manifest.version)
            raise LostRaceError(_OVERTAKEN)

    def live_file(self, name: str) -> Path | None:
        """A local copy of a file of the live version, which is read once. None if it is damaged, or none is live."""
        if self.live is None:
            return None
        if name not in self._live_files:
            folder = self.store.versions.folder(self.live.version)
            try:
                self._live_files[name] = checksums.sound_copy(folder, self.live, name, self._scratch)
            except DamagedError:
                self._live_files[name] = None
        return self._live_files[name]

    def mend_live(self) -> bool:
        """Read every file of the live version, and restore its model's. Returns whether it is whole afterwards."""
        if self.live is None:
            return True
        of_model = {name: file for name, file in self.live.files.items() if "/" in name}
        restored, lost = self.store.versions.mend(replace(self.live, files=of_model))
        lost += [name for name in self.live.files if name not in of_model and not self.live_file(name)]
        if restored:
            self.note_damage(f"The live version's {', '.join(restored)} was damaged, and is restored.")
        if lost:
            self.note_damage(
                f"{self.live.version} can't be downloaded, since its {', '.join(lost)} is damaged. "
                "A rebuilt version has to be published or promoted, or an earlier one rolled back to."
            )
        if self.store.versions.shows_queries(self.live):
            log.info("Building a version whose report holds no held-out query")
            return False
        return not lost

    def note_damage(self, line: str) -> None:
        log.warning("%s", line)
        self.damage.append(line)

    def hold(self) -> None:
        """Call before the first write. It is put off until then so that a mistyped catalogue leaves no store behind."""
        if self.store.writable and not self._lease:
            self.store.prepare(self._single_writer)
            self._lease = Lease(self.store, self.run_id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if not self._lease:
            return
        self._lease.stop_renewing()
        is_overtaken = False
        with suppress(OSError):  # What stays is `prune`'s to remove, and must not hide the run's own result.
            if is_overtaken := isinstance(error, Exception) and self._has_lost_live():
                self._delete_unfinished()
            storage.delete_tree(self.work)
        if is_overtaken:  # Whatever the error says, its cause is that the live version's files went.
            raise LostRaceError(_OVERTAKEN) from error

    def _has_lost_live(self) -> bool:
        release = vars(self).get("release")
        return bool(release and any(release.live in each.replaced for each in self.store.releases.log(release.number)))

    def _delete_unfinished(self) -> None:
        for name in self.store.versions.stored_names():
            if versions.is_written_by(name, [self.run_id]) and not self.store.versions.recover_manifest(name)[0]:
                self.store.versions.delete(name)
