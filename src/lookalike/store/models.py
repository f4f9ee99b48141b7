"""Packaged models, stored once under their fingerprints."""

import re
import tempfile
from pathlib import Path

from filelock import FileLock

from lookalike.files import storage
from lookalike.files.locations import is_local
from lookalike.records.model import INFO_FILE, ModelInfo
from lookalike.store import documents
from lookalike.store.cache import cache_folder
from lookalike.store.layout import Store


def is_fingerprint(name: str) -> bool:
    return re.fullmatch(r"[0-9a-f]{16}", name) is not None


def find(store: Store, fingerprint: str) -> ModelInfo | None:
    try:
        document = storage.read_bytes(store.at("models", fingerprint, INFO_FILE))
    except FileNotFoundError:
        return None
    return documents.parse(ModelInfo, document, f"The model {fingerprint} in {store}")


def list_models(store: Store) -> list[ModelInfo]:
    return [info for name in storage.list_folders(store.at("models")) if (info := find(store, name))]


def save(store: Store, folder: Path, info: ModelInfo) -> None:
    """Store the packaged model in `folder`, unless its fingerprint is there already."""
    if find(store, info.fingerprint):
        return
    # The info file goes last, since it is what says that the model is there.
    for path in sorted(folder.iterdir(), key=lambda path: path.name == INFO_FILE):
        storage.upload(path, store.at("models", info.fingerprint, path.name))


def delete(store: Store, fingerprint: str) -> None:
    storage.delete(store.at("models", fingerprint, INFO_FILE))
    storage.delete_tree(store.at("models", fingerprint))


def local_folder(store: Store, fingerprint: str) -> Path:
    """The stored model as a local folder: itself, or a copy that this machine keeps."""
    location = store.at("models", fingerprint)
    if is_local(location):
        return Path(location)
    cache = cache_folder(store, "models")
    with FileLock(cache / f"{fingerprint}.lock"):
        if not (cache / fingerprint).exists():
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                partial = Path(scratch, fingerprint)
                partial.mkdir()
                for entry in storage.list_files(location):
                    storage.download(store.at("models", fingerprint, entry.name), partial / Path(entry.name).name)
                partial.rename(cache / fingerprint)
    return cache / fingerprint
