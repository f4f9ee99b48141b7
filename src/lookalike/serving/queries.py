"""From a request's body to a query. Nothing in one is ever taken for a path or a URL."""

from collections.abc import Sequence
from typing import Annotated, Any
from urllib.parse import parse_qsl

from fastapi import HTTPException
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json
from python_multipart import FormParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

MAX_K = 1000
KINDS = "image", "text", "id", "label", "vector"
JSON, MULTIPART, FORM, IMAGE = "application/json", "multipart/form-data", "application/x-www-form-urlencoded", "image/*"
MOST_BYTES = {MULTIPART: 32 * 2**20, IMAGE: 32 * 2**20, JSON: 8 * 2**20, FORM: 2**20}
_MOST_FIELDS = 32
_EXAMPLES = {"where": '{"price": {"lte": 50}}', "vector": "[0.1, 0.2]", "box": "[0, 0, 40, 40]"}
"""Of the fields that a form writes as JSON."""


class Query(BaseModel):
    """Exactly one of `image`, `text`, `id`, `label` and `vector`. In a form, lists and `where` are written as JSON."""

    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)

    text: str | None = Field(None, max_length=2000, description="Find this, with a CLIP or SigLIP model.")
    id: str | None = Field(None, description="Find what looks like this item.")
    label: str | None = Field(None, description="Find other products that look like this one.")
    vector: Annotated[list[float], Field(fail_fast=True)] | None = None
    k: int = Field(10, ge=1, le=MAX_K, description="How many hits.")
    where: dict[str, Any] | None = Field(None, description='Such as {"brand": ["a", "b"], "price": {"lte": 50}}.')
    distinct: str | None = Field(None, description="Return each value of this column, such as `label`, once.")
    min_score: float | None = Field(None, description="Leave out hits with a lower cosine.")
    box: tuple[float, float, float, float] | None = Field(
        None, description="Left, top, right and bottom of the part to search with, in pixels of the upright image."
    )


def body_kind(content_type: str) -> str:
    """A key of `MOST_BYTES`."""
    kind = content_type.partition(";")[0].strip().lower() or FORM
    if kind.startswith("image/") or kind == "application/octet-stream":
        return IMAGE
    if kind not in MOST_BYTES:
        raise HTTPException(415, f"Expected the Content-Type to be one of {', '.join(MOST_BYTES)}.")
    return kind


def parse_query(content_type: str, body: bytes, query_string: bytes) -> dict[str, Any]:
    """The keywords of `Searcher.search` that were given, in the body or after the URL's `?`. An image is its bytes."""
    kind = body_kind(content_type)
    try:
        fields = _typed(_unquoted(query_string))
        if kind == JSON:
            fields += _json_object(body).items()
        elif kind == IMAGE:
            fields.append(("image", body))
        else:
            fields += _typed(_unquoted(body) if kind == FORM else _parts(content_type, body))
    except ValueError as error:
        raise HTTPException(400, f"The request can't be read as {kind}: {error}") from None
    if unknown := next((name for name, _ in fields if name != "image" and name not in Query.model_fields), None):
        hint = f" Send JSON as {JSON}." if unknown.startswith("{") else ""
        known = ", ".join(["image", *Query.model_fields])
        raise HTTPException(400, f"There is no field {unknown[:40]!r}. Expected some of {known}.{hint}")
    if len(given := dict(fields)) < len(fields):
        raise HTTPException(400, "A field is given twice. Send one query a request, and all of `where` as one object.")
    if sum(given.get(name) is not None for name in KINDS) != 1:
        raise HTTPException(400, f"Give exactly one of {', '.join(KINDS)}.")
    if not isinstance(image := given.pop("image", None), bytes | None):
        raise HTTPException(400, "Upload `image` as a file (curl -F image=@photo.jpg). No path or URL is opened.")
    query = vars(validated(Query, {name: value for name, value in given.items() if value is not None}))
    query["image"] = image
    return {name: value for name, value in query.items() if value is not None}


def validated[M: BaseModel](model: type[M], given: dict[str, Any] | bytes) -> M:
    try:
        return model.model_validate_json(given) if isinstance(given, bytes) else model.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        raise HTTPException(400, f"{'.'.join(map(str, first['loc'])) or 'body'}: {first['msg']}.") from None


def _json_object(body: bytes) -> dict[str, Any]:
    if not isinstance(document := from_json(body.decode("utf-8-sig")), dict):
        raise ValueError("expected an object")
    return document


def _unquoted(form: bytes) -> list[tuple[str, str]]:
    return parse_qsl(form.decode(), keep_blank_values=True, errors="strict", max_num_fields=_MOST_FIELDS)


def _parts(content_type: str, body: bytes) -> list[tuple[str, str | bytes]]:
    """An uploaded `image` stays bytes. Any other part is text, even if it was sent as a file."""
    found: list[tuple[str, str | bytes]] = []
    ends = []

    def add(name: bytes | None, value: bytes, is_file: bool) -> None:
        if len(found) == _MOST_FIELDS:
            raise FormParserError("too many fields")
        if is_file and name == b"image":
            found.append(("image", value))
        elif len(value) > MOST_BYTES[JSON]:
            raise HTTPException(413, f"Expected a field to have at most {MOST_BYTES[JSON] // 2**20} MiB.")
        elif is_file and (field := (name or b"").decode()) not in Query.model_fields:
            found.append((field, ""))  # Most likely a photo under another name, which is what the caller must be told.
        else:
            found.append(((name or b"").decode(), value.decode("utf-8-sig")))

    FormParser(
        MULTIPART,
        on_field=lambda field: add(field.field_name, field.value or b"", False),
        on_file=lambda file: add(file.field_name, file.file_object.getvalue(), bool(file.file_name or file.size)),  # type: ignore[union-attr]
        on_end=lambda: ends.append(True),
        boundary=parse_options_header(content_type)[1].get(b"boundary"),
        config={"MAX_MEMORY_FILE_SIZE": len(body), "MAX_FIELD_SIZE": len(body)},
    ).write(body)
    if not ends:  # What is missing might be the filter.
        raise FormParserError("it stops before its last boundary")
    return found


def _typed(fields: Sequence[tuple[str, str | bytes]]) -> list[tuple[str, Any]]:
    """A form has only text, and sends the fields that were left blank too."""
    typed: list[tuple[str, Any]] = []
    for name, value in fields:
        if value == "":
            typed.append((name, None))
        elif isinstance(value, str) and name in _EXAMPLES:
            is_bare_list = name != "where" and not value.lstrip().startswith("[")
            try:
                typed.append((name, from_json(f"[{value}]" if is_bare_list else value)))
            except ValueError as error:
                raise HTTPException(400, f"Expected `{name}` as JSON, like {_EXAMPLES[name]}: {error}") from None
        else:
            typed.append((name, value))
    return typed
