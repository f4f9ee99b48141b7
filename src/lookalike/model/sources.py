"""Finding a model by its name: a folder, a prefix or a Hugging Face repository."""

import os
import re
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from safetensors import SafetensorError

from lookalike.errors import UsageError
from lookalike.io import locations, storage
from lookalike.model import checkpoint
from lookalike.model.checkpoint import (
    CONFIG_FILE,
    PACKAGED_FILES,
    PROCESSOR_FILE,
    WEIGHT_FILES,
    WHOLE_PROCESSOR_FILE,
    matches,
    read_json,
)
from lookalike.model.identity import identify, read_info
from lookalike.records.model import INFO_FILE, Fit, ModelInfo, Preprocessing

_PROCESSOR_FILES = (PROCESSOR_FILE, WHOLE_PROCESSOR_FILE)
_SOURCE_FILES = (*PACKAGED_FILES, *_PROCESSOR_FILES, INFO_FILE)
_HUB_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+)(?:@(.+))?")
_CLIP = "laion/CLIP-ViT-B-32-laion2B-s34B-b79K"
_LONGEST_TIMEOUT_S = 86_400


@dataclass(frozen=True)
class Resolved:
    folder: Path
    info: ModelInfo


def resolve_model(name: str, fit: Fit | None, scratch: Path) -> Resolved:
    """A local folder for a hub name[@revision], a folder or a prefix. Without `fit`, the model keeps its own."""
    shown = locations.public_uri(name)
    revision = surveyed = None
    if "://" in name:
        folder = _from_prefix(name, scratch)
    elif Path(name).expanduser().is_dir() or not (hub_name := _HUB_NAME.fullmatch(name)):
        folder = Path(name).expanduser().absolute()
        shown = str(folder)
    else:
        folder, surveyed = _from_hub(hub_name[1], hub_name[2])
        shown, revision = hub_name[1], folder.name
    if not (folder / CONFIG_FILE).is_file():
        raise UsageError(
            f"Expected a model with a {CONFIG_FILE} at {shown}, found none. "
            "Give a folder written by save_pretrained, or a Hugging Face name such as facebook/dinov2-small."
        )
    try:
        claimed = read_info(folder) if (folder / INFO_FILE).exists() else None
        fit = fit or (claimed.preprocessing.fit if claimed else "crop")
        # New weights at an old path must never pass for the old ones.
        info = identify(folder, shown, revision, fit, claimed, surveyed)
    except (ValueError, KeyError, TypeError, SafetensorError) as error:
        raise UsageError(f"The model at {shown} is damaged ({error}). Save or download it again.") from error
    if claimed and revision is None and claimed.fingerprint == info.fingerprint:
        info = replace(info, name=claimed.name, revision=claimed.revision)
    return Resolved(folder, info)


def _from_prefix(prefix: str, scratch: Path) -> Path:
    scratch.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="model-", dir=scratch))
    prefix = locations.absolute(prefix)
    for entry in storage.list_files(prefix):
        if matches(entry.name, _SOURCE_FILES):
            storage.download(locations.join(prefix, entry.name), folder / entry.name)
    return folder


def _from_hub(repository: str, revision: str | None) -> tuple[Path, Preprocessing | None]:
    """The snapshot folder, which is named for its commit, and what a survey found if it took one.

    Without a connection, the hub's cache answers.
    """
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import constants, hf_hub_download, snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    # A timeout that is meant as "never" overflows in the hub's HTTP library.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_TIMEOUT_S)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _LONGEST_TIMEOUT_S)
    surveyed = None
    try:
        with disable_progress_bars():
            folder = Path(hf_hub_download(repository, CONFIG_FILE, revision=revision)).parent
            family = checkpoint.family_of(read_json(folder / CONFIG_FILE))
            if family not in checkpoint.SELF_DESCRIBING:
                from lookalike.model.survey import survey_preprocessing

                # A model of the wrong kind is refused before its weights are fetched.
                snapshot_download(repository, revision=folder.name, allow_patterns=[CONFIG_FILE, *_PROCESSOR_FILES])
                surveyed = survey_preprocessing(folder)
            snapshot_download(repository, revision=folder.name, allow_patterns=list(_SOURCE_FILES))
    except UsageError:
        raise
    except Exception as error:  # The hub's client raises its HTTP library's errors as well as its own.
        raise UsageError(
            f"Expected {repository} to be a folder or a Hugging Face model, but there is no such folder and it "
            f"couldn't be downloaded ({type(error).__name__}). Check the name, the connection and HF_TOKEN."
        ) from error
    if not any(matches(name, WEIGHT_FILES) for name in os.listdir(folder)):
        raise UsageError(
            f"Expected {repository} to have its weights in model.safetensors, found none on {revision or 'main'}. "
            "Pickled weights are never loaded. If its Community tab has a pull request that adds safetensors, name "
            f"that: {repository}@refs/pr/NUMBER." + (f" Or use {_CLIP}, which has them." if family == "clip" else "")
        )
    return folder, surveyed
