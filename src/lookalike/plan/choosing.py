"""Which model a job uses."""

from dataclasses import replace

from lookalike.errors import UsageError
from lookalike.io.locations import redact
from lookalike.io.workspace import Workspace
from lookalike.model.packaging import package_model
from lookalike.model.sources import Resolved, resolve_model
from lookalike.plan.mending import mend_model
from lookalike.records.model import Fit, ModelInfo
from lookalike.settings.run import RunSettings
from lookalike.store import models
from lookalike.store.snapshot import Snapshot


def choose_model(
    workspace: Workspace,
    snapshot: Snapshot,
    settings: RunSettings,
    name: str | None,
    fit: Fit | None,
    *,
    may_differ: bool = True,
) -> ModelInfo:
    """The model that `name` and `fit` ask for, else the live one, else the one that the settings seed a store with.

    It is in the store afterwards, and sound, unless that is read-only.
    """
    store = snapshot.store
    live = snapshot.live.model if snapshot.live else None
    # A hub name means the revision that went live, not whatever the hub has tonight. Only a rollout moves on.
    means_live = live is not None and (name is None or (not may_differ and live.revision and name == live.name))
    reference = live.fingerprint if live and means_live else name or settings.model
    info = None
    if models.is_fingerprint(reference):
        if store.writable:
            mend_model(workspace, snapshot, reference)
        info = live if live and live.fingerprint == reference else store.models.find(reference)
    if info is None and models.is_fingerprint(reference):
        raise UsageError(f"{store} holds no model {reference}. `lookalike versions` shows the ones in use.")

    folder = None
    if info is None or fit not in (None, info.preprocessing.fit):
        source = str(store.models.local_folder(reference)) if info else reference
        resolved = resolve_model(source, fit or settings.fit, workspace.scratch())
        # A stored model keeps its name under another fit, where the path of its copy would say nothing.
        info = replace(resolved.info, name=info.name, revision=info.revision) if info else resolved.info
        folder = resolved.folder
        if live and not (fit or settings.fit) and info.preprocessing.fit == "crop" != live.preprocessing.fit:
            # Naming the live model again, without its --fit, still means the live model.
            same_fit = resolve_model(source, live.preprocessing.fit, workspace.scratch()).info
            info = live if same_fit.fingerprint == live.fingerprint else info
    if live and not may_differ and info.fingerprint != live.fingerprint:
        raise UsageError(
            f"The live version uses {live.name} ({live.fingerprint}, fit {live.preprocessing.fit}), not "
            f"{redact(name or live.name)} ({info.fingerprint}, fit {info.preprocessing.fit}). "
            "Use `lookalike rollout --model ...`, which measures one against the other before it switches."
        )
    if folder is None or not store.writable:
        return info
    snapshot.hold()
    mend_model(workspace, snapshot, info.fingerprint, Resolved(folder, info))
    if stored := store.models.find(info.fingerprint):
        return stored
    packaged = workspace.scratch() / "model"
    package_model(Resolved(folder, info), packaged, linked=True)
    store.models.save(packaged, info)
    return info
