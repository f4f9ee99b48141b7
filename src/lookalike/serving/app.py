"""The routes."""

import asyncio
import base64
import hashlib
import re
import time
from importlib import metadata, resources
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import HTMLResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, ConfigDict, Field

from lookalike.errors import one_line
from lookalike.following import Follower
from lookalike.io.fetch import FetchOptions
from lookalike.progress import log
from lookalike.serving import queries
from lookalike.serving.access import Access
from lookalike.serving.answering import Answerer
from lookalike.serving.metrics import Metrics
from lookalike.serving.uploads import SMALL_BYTES, Uploads


class Hit(BaseModel):
    """It also has each column that the catalogue was asked to keep."""

    model_config = ConfigDict(extra="allow")

    id: str
    uri: str | None
    score: float = Field(description="The cosine between the query and the item.")
    label: str | None
    category: str | None


class Answer(BaseModel):
    version: str
    hits: list[Hit]


class Refusal(BaseModel):
    detail: str


class Items(BaseModel):
    ids: list[str] = Field(min_length=1, max_length=24)


def make_app(follower: Follower, access: Access, fetch: FetchOptions) -> FastAPI:
    metrics, uploads = Metrics(follower), Uploads()
    answerer = Answerer(follower, metrics, fetch)
    # FastAPI's own pages of documentation load their scripts from other hosts.
    app = FastAPI(title="Lookalike", version=metadata.version("lookalike"), docs_url=None, redoc_url=None)
    public = APIRouter(dependencies=[Depends(access.check_host)])
    documented = [Depends(HTTPBearer(auto_error=False))] if access.token else []
    guarded = APIRouter(dependencies=[Depends(access.check_host), Depends(access.check_caller), *documented])
    page = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    page_headers = {"Content-Security-Policy": _policy(page), "Referrer-Policy": "same-origin"}
    refusals: dict[int | str, dict[str, Any]] = {status: {"model": Refusal} for status in ("4XX", 503)}

    @guarded.post("/search", response_model=Answer, responses=refusals, openapi_extra=_search_body())
    async def search(request: Request) -> Response:
        """The nearest items to a photo, text, an item, a product or a vector, best first."""
        started, kind, status = time.perf_counter(), "unread", 200
        try:
            content_type = request.headers.get("content-type", "")
            async with uploads.body(request, queries.MOST_BYTES[queries.body_kind(content_type)]) as body:
                given = content_type, bytes(body), request.scope["query_string"]
                is_small = len(body) <= SMALL_BYTES
                query = (
                    queries.parse_query(*given) if is_small else await asyncio.to_thread(queries.parse_query, *given)
                )
                del given
                kind = next(name for name in queries.KINDS if name in query)
                answer = await answerer.search(query)
            metrics.seconds.labels(kind).observe(time.perf_counter() - started)
            return Response(answer, media_type=queries.JSON)
        except HTTPException as refusal:
            status = refusal.status_code
            raise
        except Exception as error:
            status = 500
            log.warning("A search by %s failed. %s", kind, one_line(error))
            raise HTTPException(status, "The search failed. The server's log says why.") from None
        finally:
            metrics.searches.labels(kind, status).inc()

    @guarded.post("/thumbnails", include_in_schema=False)
    async def thumbnails(request: Request) -> dict[str, str]:
        async with uploads.body(request, 2**20) as body:
            return await answerer.thumbnails(queries.validated(Items, bytes(body)).ids)

    @guarded.get("/version")
    async def version() -> dict[str, Any]:
        """The version in use. `problem` says why, if that may not be the live one."""
        searcher = follower.current
        manifest, model = searcher.manifest, searcher.manifest.model
        return {
            "version": manifest.version,
            "items": manifest.index.count,
            "dim": manifest.index.dim,
            "model": model and {"name": model.name, "fingerprint": model.fingerprint, "text": model.text},
            "columns": searcher.table.shown,
            "problem": follower.problem,
        }

    @guarded.get("/metrics", response_class=Response)
    async def prometheus_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @public.api_route("/healthz", methods=["HEAD"], include_in_schema=False)
    @public.get("/healthz")
    async def health() -> dict[str, str]:
        """200 whenever searches are answered. The status is `stale` while the source can't be followed."""
        return {"status": "stale" if follower.problem else "ok", "version": follower.current.manifest.version}

    @public.get("/", include_in_schema=False)
    async def home() -> HTMLResponse:
        return HTMLResponse(page, headers=page_headers)

    app.include_router(guarded)
    app.include_router(public)
    return app


def _policy(page: str) -> str:
    """The page runs its own script and style, and loads nothing from elsewhere."""
    inline = (
        f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()}'"
        for tag, code in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL)
    )
    fixed = "default-src 'none'; img-src data: blob:; connect-src 'self'; form-action 'none'; frame-ancestors 'none'"
    return "; ".join([fixed, *inline])


def _search_body() -> dict[str, Any]:
    """The route reads its body itself, to hold it to the limits, so FastAPI has to be told what it takes."""
    schema = queries.Query.model_json_schema()
    file = {"type": "string", "format": "binary"}
    with_image = schema | {"properties": {"image": file} | schema["properties"]}
    as_json = {name: {"contentType": queries.JSON} for name in ("where", "vector", "box")}
    content = {
        queries.MULTIPART: {"schema": with_image, "encoding": as_json},
        queries.JSON: {"schema": schema},
        queries.FORM: {"schema": schema, "encoding": as_json},
        queries.IMAGE: {"schema": file},
    }
    return {"requestBody": {"required": True, "content": content}}
