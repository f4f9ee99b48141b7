"""Records to JSON and back."""

from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from lookalike.errors import LookalikeError

T = TypeVar("T")


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def dump(record: Any) -> bytes:
    return _adapter(record.__class__).dump_json(record, indent=2) + b"\n"


def parse(kind: type[T], document: bytes, what: str) -> T:
    try:
        return _adapter(kind).validate_json(document)  # type: ignore[arg-type]
    except ValidationError as error:
        first = error.errors()[0]
        raise LookalikeError(f"{what} is damaged: {'.'.join(map(str, first['loc']))} {first['msg']}.") from None
