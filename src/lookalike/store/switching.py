"""Changing which version is live: publish, promote and roll back."""

from dataclasses import replace
from uuid import uuid4

from lookalike.errors import DamagedError, LookalikeError, RefusedError
from lookalike.io import storage
from lookalike.io.locations import join
from lookalike.records.manifest import ITEMS_FILE, Finding, Manifest
from lookalike.settings.gate import GateSettings
from lookalike.store import releases, versions
from lookalike.store.releases import LostRaceError, Release
from lookalike.store.store import Store


def publish(store: Store, planned_against: Release | None, manifest: Manifest, run_id: str) -> None:
    """Make a saved candidate live, unless the live version has changed since the run was planned.

    Raises `LostRaceError` where planning again is right, and `LookalikeError` where it would undo someone's decision.
    """
    after = planned_against
    while True:
        try:
            store.releases.append(after, "publish", manifest.version, run_id, accepted=manifest.gate.consent)
            return
        except LostRaceError:
            newer = store.releases.log(after.number if after else 0)
        if any(release.run_id == run_id for release in newer):
            return
        live = planned_against.live if planned_against else None
        if any(not each.is_upkeep or each.live != live or manifest.version in each.retired for each in newer):
            break
        after = newer[-1]

    store.versions.delete(manifest.version)
    if any(release.action == "rollback" for release in newer):
        raise LookalikeError(f"{store} was rolled back during this run, so nothing was published. Vectors are kept.")
    expected = manifest.baseline_model if manifest.baseline else manifest.fingerprint
    if newer[-1].live and store.versions.manifest(newer[-1].live).fingerprint != expected:
        raise LookalikeError(f"The model of {store} changed during this run, so nothing was published. Run it again.")
    raise LostRaceError(f"Other runs keep publishing to {store} first. Vectors are kept; run it again.")


def promote(store: Store, version: str, limits: GateSettings) -> Manifest:
    """Make `version` live and lift any hold. Each check or rule that refused it must be in `limits.accept`."""
    log = store.require().releases.log()
    manifest = _usable(store, version, log)
    version = manifest.version
    gate = manifest.gate
    if all(release.live != version for release in log):
        live = store.versions.recover_manifest(log[-1].live)[0] if log and log[-1].live else None
        later = [*_doubted(store, manifest), *(_overtaken(manifest, live, limits) if live else [])]
        gate = replace(gate, findings=[*gate.findings, *(each for each in later if each not in gate.findings)])
    # Promoting is what lifts a hold, so that refusal needs no more consent.
    gate = gate.accepting({*limits.accept, "hold"})
    if gate.refusals:
        raise RefusedError(f"{version} was not promoted. {gate.why_refused()}")
    # Consent lands with the record, so a promotion that loses its race leaves the candidate as it was.
    store.releases.append(log[-1] if log else None, "promote", version, uuid4().hex, accepted=gate.consent)
    manifest = replace(manifest, gate=gate)
    store.versions.write_manifest(manifest)
    return manifest


def rollback(store: Store, to: str | None = None) -> Manifest:
    """Make an earlier version live again, with its model, and hold it there until something is promoted."""
    log = store.require().releases.log()
    if to is None:
        earlier = releases.lineage(log)[:-1]
        if not earlier:
            raise LookalikeError(f"{store} has no earlier version to roll back to.")
        to = earlier[-1]
    manifest = _usable(store, to, log)
    to = manifest.version
    if all(release.live != to for release in log):
        raise LookalikeError(f"{to} has never been live, so it can't be rolled back to. Use `lookalike promote`.")
    store.releases.append(log[-1], "rollback", to, uuid4().hex)
    return manifest


def _usable(store: Store, version: str, log: list[Release]) -> Manifest:
    """Of `version`, or of the one that has taken its place."""
    version = releases.successors(log).get(version, version)
    if version in releases.retired_versions(log):
        raise LookalikeError(f"{version} has been pruned. `lookalike versions` lists what is left.")
    manifest, is_sound = store.versions.recover_manifest(version)
    manifest = manifest or store.versions.manifest(version)  # That says what is wrong.
    if lost := store.versions.mend(manifest)[1]:
        raise DamagedError(
            f"{version} is damaged: {lost[0]} is missing or does not match its checksum. Choose another."
        )
    if _holds_takedown(store, version):
        raise LookalikeError(
            f"{version} holds a photo that was taken down. Run `lookalike forget {store}`, which takes it out."
        )
    if not is_sound:
        store.versions.write_manifest(manifest)
    return versions.with_consent(manifest, log)


def _holds_takedown(store: Store, version: str) -> bool:
    """As it may where `forget` was cut short, or the run that wrote it was."""
    if not (hashes := store.takedowns.hashes()):
        return False
    from lookalike.io.tables import rows_among

    return bool(len(rows_among(join(store.versions.folder(version), ITEMS_FILE), {"content_hash": hashes}, ["id"])))


def _doubted(store: Store, candidate: Manifest) -> list[Finding]:
    """What later gates have found out about the candidate's vectors."""
    import numpy as np
    import pyarrow.parquet as pq

    from lookalike.store.hashes import from_arrow, keys_of

    if not candidate.model:
        return []
    doubts = store.doubts(candidate.model.backbone)
    if doubts.generation() != candidate.generation:
        rule, value = "Vectors since it was gated", "set aside by --re-embed"
        return [Finding.of("coverage.unverified", rule, False, value, "unchanged")]
    if not (suspects := doubts.suspects()):
        return []
    with storage.open_read(join(store.versions.folder(candidate.version), ITEMS_FILE)) as file:
        keys = keys_of(from_arrow(pq.read_table(file, columns=["content_hash"])["content_hash"]))
    wrong = int(np.isin(np.array(list(suspects), np.uint64), keys).sum())
    rule, remedy = "Vectors that a later gate found wrong", "Run again with --re-embed."
    return [Finding("integrity", rule, False, str(wrong), "0", remedy=remedy)] if wrong else []


def _overtaken(candidate: Manifest, live: Manifest, limits: GateSettings) -> list[Finding]:
    """What the gate could not have known when it judged `candidate`, because `live` was not its baseline."""
    findings = []
    if candidate.sample and not live.sample:
        value = f"a sample of {candidate.sample:,}"
        findings.append(
            Finding.of("coverage.sample", "Items in place of a full index", False, value, "the whole catalogue")
        )
    elif candidate.sample == live.sample and candidate.baseline != live.version:
        least = live.counts.indexed - 2 * max(limits.tolerated_images, limits.max_vanished * live.counts.indexed)
        if candidate.counts.indexed < least:
            rule = "Items against a version that went live since"
            value = f"{candidate.counts.indexed:,}"
            findings.append(Finding.of("coverage.vanished", rule, False, value, f"at least {least:,.0f}"))
    compared_with = candidate.baseline_model
    if live.fingerprint not in (candidate.fingerprint, compared_with):
        value = f"{compared_with or 'none'}, not the live model"
        findings.append(
            Finding.of("rollout.baseline", "Model it was compared with", False, value, str(live.fingerprint))
        )
    return findings
