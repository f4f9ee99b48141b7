"""Records to JSON and back. Each document carries a checksum of its other fields."""

import hashlib
import json
from collections.abc import Callable
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError

from lookalike.errors import DamagedError


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def dump(record: Any) -> bytes:
    fields = json.loads(_adapter(record.__class__).dump_json(record))
    return json.dumps(fields | {"checksum": _checksum(fields)}, indent=2).encode() + b"\n"


def parse[T](kind: type[T], document: bytes, what: str, check: Callable[[T], None] | None = None) -> T:
    """`check` raises for a record that is well formed, yet must not be used."""
    try:
        record = _adapter(kind).validate_json(document)  # type: ignore[arg-type]
    except ValidationError as error:
        first = error.errors()[0]
        raise DamagedError(f"{what} is damaged: {'.'.join(map(str, first['loc']))} {first['msg']}.") from None
    if check:
        check(record)
    fields = json.loads(document)
    # The first release wrote no checksums.
    if "checksum" in fields and fields.pop("checksum") != _checksum(fields):
        raise DamagedError(f"{what} is damaged: it does not match its checksum.")
    return record


def with_texts(document: bytes, change: Callable[[str], str]) -> bytes:
    """A document of any kind, with `change` applied to each text in it. The same bytes if that changes none."""

    def walk(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: walk(each) for key, each in value.items()}
        return list(map(walk, value)) if isinstance(value, list) else change(value) if isinstance(value, str) else value

    fields = json.loads(document)
    fields.pop("checksum", None)
    return document if (changed := walk(fields)) == fields else dump(changed)


def has_checksum(document: bytes) -> bool:
    return "checksum" in json.loads(document)


def _checksum(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:16]
