"""Every setting, once. Each is an option, a key of `lookalike.toml` and a `LOOKALIKE_*` variable."""

import tomllib
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_origin

from pydantic import PrivateAttr, ValidationError, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict

from lookalike.errors import UsageError
from lookalike.io.locations import absolute
from lookalike.settings.base import Slice
from lookalike.settings.catalogue import CatalogueSettings
from lookalike.settings.gate import GateSettings
from lookalike.settings.index import IndexSettings
from lookalike.settings.run import (
    NO_QUERIES,
    BackfillSettings,
    PruneSettings,
    ReEmbedSettings,
    RunSettings,
    WorkerSettings,
)
from lookalike.settings.schedule import ScheduleSettings
from lookalike.settings.training import TrainingSettings

DEFAULT_FILE = Path("lookalike.toml")


class Settings(
    BaseSettings,
    RunSettings,
    CatalogueSettings,
    IndexSettings,
    TrainingSettings,
    GateSettings,
    WorkerSettings,
    ReEmbedSettings,
    BackfillSettings,
    PruneSettings,
    ScheduleSettings,
):
    """Keyword arguments over `LOOKALIKE_*` variables over defaults. `load_settings` adds the file."""

    model_config = SettingsConfigDict(
        env_prefix="LOOKALIKE_",
        env_prefix_target="all",
        env_ignore_empty=True,
        enable_decoding=False,
        validate_by_name=True,
    )

    _keywords: frozenset[str] = PrivateAttr(frozenset())

    @field_validator("*", mode="before")
    @classmethod
    def _as_typed(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, Path):
            return str(value)
        if isinstance(value, str) and get_origin(cls.model_fields[str(info.field_name)].annotation) is list:
            return [part.strip() for part in value.split(",") if part.strip()]
        return value

    @property
    def local_device(self) -> str:
        """The device for this process's own work. A cluster's GPUs are its workers', and a head node may have none."""
        return "auto" if self.device == "cuda" and self.ray not in (None, "local") else self.device

    def only[S: Slice](self, kind: type[S]) -> S:
        """One slice, for this process's own work. It holds no other setting, so it may travel to workers."""
        values = {name: self.local_device if name == "device" else getattr(self, name) for name in kind.model_fields}
        return kind(**values)

    def asked(self, name: str) -> Any:
        """A setting's value if it was a keyword of `load_settings`, which stands for an option of a command.

        `model` and `fit` from the file or the environment only seed an empty store.
        """
        return getattr(self, name) if name in self._keywords else None

    def location(self, name: str) -> str:
        """The absolute location of `catalogue` or `store`, which the caller can't do without."""
        if (value := getattr(self, name)) is None:
            raise UsageError(f"No {name} was given. Name one on the command line, or as `{name}` in {DEFAULT_FILE}.")
        return absolute(value)


def load_settings(config: str | Path | None = None, **given: Any) -> Settings:
    """Keyword arguments over variables over the settings file, which is `./lookalike.toml` unless named."""
    from_file = _read(config)
    if once := [key for key in ReEmbedSettings.model_fields if from_file.get(key)]:
        raise UsageError(
            f"{once[0]} in {config or DEFAULT_FILE} would embed everything again on every night. "
            "Give it once, as an option."
        )
    aliases = {name: field.alias for name, field in Settings.model_fields.items() if field.alias}
    layers = from_file, EnvSettingsSource(Settings)(), given
    try:
        settings = Settings(**{aliases.get(name, name): value for layer in layers for name, value in layer.items()})
    except ValidationError as error:
        raise UsageError("; ".join(map(_explain, error.errors()))) from None
    settings._keywords = frozenset(given.keys() & {"model", "fit"})
    return settings


def unchecked_settings(config: str | Path | None) -> dict[str, Any]:
    """What can be read of the variables and the file, for reporting a failure that may be a mistake in them."""
    from_file: dict[str, Any] = {}
    with suppress(UsageError):
        from_file = _read(config)
    return from_file | EnvSettingsSource(Settings)()


def _read(config: str | Path | None) -> dict[str, Any]:
    path = Path(config or DEFAULT_FILE)
    if not (config or path.exists()):
        return {}
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UsageError(f"Can't read the settings file {path} as UTF-8 TOML: {error}") from None
    values = {key.strip().lower().replace("-", "_"): value for key, value in values.items()}
    return {key: _anchored(key, value, path.absolute().parent) for key, value in values.items()}


def _anchored(key: str, value: Any, folder: Path) -> Any:
    """Paths in the file are relative to it, so that it means the same from any working directory."""
    if isinstance(value, list):
        return [_anchored(key, each, folder) for each in value]
    if not isinstance(value, str) or not value or "://" in value:
        return value
    always = key in ("catalogue", "store", "image_root", "photos") or (key == "queries" and value != NO_QUERIES)
    if always or key == "allow" or key.endswith("model"):
        beside = folder / Path(value).expanduser()
        return str(beside) if always or beside.is_dir() else value
    return value


def _explain(problem: Any) -> str:
    name = str(problem["loc"][0]) if problem["loc"] else "settings"
    if problem["type"] != "extra_forbidden":
        return f"{name}: {problem['msg'].removeprefix('Value error, ')} (found {problem['input']!r})"
    if isinstance(problem["input"], dict):
        return f"[{name}]: the settings file has no sections; put every key at the top"
    similar = get_close_matches(name, Settings.model_fields, n=1)
    return f"{name}: no such setting" + (f"; did you mean {similar[0]}?" if similar else "")
