"""Reading the page's requests and writing its answers."""

import json
from datetime import datetime
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from asyncflow.errors import EncodingError, RunNotFound, ScheduleNotFound, StoreError

T = TypeVar("T")


class NotJson(Exception):
    """No form can send JSON, so refusing all else also stops other sites in a browser that does not name the origin."""


CODES = {
    RunNotFound: 404,
    ScheduleNotFound: 404,
    StoreError: 503,
    NotJson: 415,
    EncodingError: 400,
    ValueError: 400,
    msgspec.DecodeError: 400,
}


def dumped(data: Any) -> str:
    # Starlette's own JSON response cannot encode a lone surrogate.
    return json.dumps(data, default=datetime.timestamp)


def answer(data: Any, status: int = 200) -> Response:
    return Response(dumped(data), status, media_type="application/json")


def complaint(error: Exception) -> dict[str, str]:
    return {"error": str(error), "type": type(error).__name__}


async def refusal(request: Request, error: Exception) -> Response:
    return answer(complaint(error), next((code for kind, code in CODES.items() if isinstance(error, kind)), 409))


def query(request: Request, shape: type[T]) -> T:
    given: dict[str, Any] = {name: value for name, value in request.query_params.items() if value}
    for name in given.keys() & {"before", "after", "seq", "faults", "children", "item"}:
        if not (given[name].isdecimal() and len(given[name]) < 19):
            raise ValueError(f"{name} must be a whole number")
    if "label" in request.query_params:
        given["label"] = request.query_params.getlist("label")
    return msgspec.convert(given, shape, strict=False)


async def body(request: Request, shape: Any) -> Any:
    if request.headers.get("content-type", "").partition(";")[0] != "application/json":
        raise NotJson("the body must be application/json")
    return msgspec.json.decode(await request.body(), type=shape)
