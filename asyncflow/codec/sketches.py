"""Objects that libraries put in their exceptions, reduced to what a handler asks of them.

A request's headers and body are never stored, since that is where credentials are, and neither are cookies.
"""

import contextlib
import importlib
import io
import sys
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any


def _headers(pairs: Iterable[tuple[str, Any]]) -> list[list[str]]:
    return [[name, str(value)] for name, value in pairs if name.lower() != "set-cookie"]


def _draw_request(request: Any) -> Any:
    return [request.method, str(request.url.copy_with(userinfo=b""))]


def _draw_response(response: Any) -> Any:
    request = content = None
    with contextlib.suppress(RuntimeError):  # it has none
        request = _draw_request(response.request)
    with contextlib.suppress(RuntimeError):  # it is a stream, and has not been read
        content = response.content
    return [response.status_code, _headers(response.headers.multi_items()), content, request]


def _make_response(httpx: Any, status: int, headers: Any, content: bytes | None, request: Any) -> Any:
    body = {"stream": httpx.ByteStream(b"")} if content is None else {"content": content}
    response = httpx.Response(status, request=request and httpx.Request(*request), **body)
    response.headers = httpx.Headers(list(map(tuple, headers)), "utf-8")  # only now, or it would be unzipped again
    return response


def _draw_requests_response(response: Any) -> Any:
    content = vars(response).get("_content")  # asking for `content` would read a stream
    plain = {name: getattr(response, name) for name in ("status_code", "reason", "url", "encoding")}
    return [plain, _headers(response.headers.items()), content if type(content) is bytes else None]


def _make_requests_response(requests: Any, plain: dict[str, Any], headers: Any, content: bytes | None) -> Any:
    response = requests.Response()
    vars(response).update(plain, raw=_make_file(io, content))
    response.headers.update(headers)
    return response


def _make_message(module: Any, *headers: Any) -> Any:
    message = module.HTTPMessage()
    for name, value in headers:
        message[name] = value
    return message


def _draw_file(file: Any) -> Any:
    """Reading any other file could block, and would take its data from its owner."""
    return [file.getvalue()[file.tell() :] if type(file) is io.BytesIO and not file.closed else None]


def _make_file(module: Any, content: bytes | None) -> Any:
    file = io.BytesIO(content or b"")
    if content is None:
        file.close()
    return file


def _nothing() -> None:
    pass


def _plain(value: Any) -> Any:
    if type(value) is dict:
        return {_plain(key): _plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value if value is None or type(value) in (bool, int, float, str, bytes) else str(value)


def _draw_validation(error: Any) -> Any:
    hidden = "input_type=" not in str(error)
    lines = [line | {"input": None} if hidden else line for line in error.errors()]
    return [error.title, hidden, _plain(lines)]


def _make_validation(core: Any, title: str, hidden: bool, lines: Any) -> Any:
    def details(line: Any) -> Any:
        known = {key: line[key] for key in ("type", "loc", "input", "ctx") if key in line}
        with contextlib.suppress(KeyError, TypeError):
            if core.ValidationError.from_exception_data(title, [known]).errors()[0]["msg"] == line["msg"]:
                return known
        return known | {"type": core.PydanticCustomError(line["type"], line["msg"], line.get("ctx"))}

    return core.ValidationError.from_exception_data(title, list(map(details, lines)), hide_input=hidden)


# By the class's public name: what to store of an instance, and how to make one from its module and that.
_SKETCHES: dict[str, tuple[Callable[[Any], Any], Callable[..., Any]]] = {
    **dict.fromkeys(["httpx.Request", "httpx2.Request"], (_draw_request, lambda httpx, *parts: httpx.Request(*parts))),
    **dict.fromkeys(["httpx.Response", "httpx2.Response"], (_draw_response, _make_response)),
    "requests.Response": (_draw_requests_response, _make_requests_response),
    "http.client.HTTPMessage": (lambda message: _headers(message.items()), _make_message),
    "io.IOBase": (_draw_file, _make_file),
    # `HTTPError` cannot be read or closed without one.
    "tempfile._TemporaryFileCloser": (lambda _: [], lambda _: SimpleNamespace(close=_nothing, cleanup=_nothing)),
    "pydantic_core.ValidationError": (_draw_validation, _make_validation),
}


def name_for(cls: type) -> str | None:
    for name in _SKETCHES:
        module, _, member = name.rpartition(".")
        if issubclass(cls, getattr(sys.modules.get(module), member, ())):
            return name
    return None


def draw(name: str, value: Any) -> Any:
    return _SKETCHES[name][0](value)


def make(name: str, data: Any) -> Any:
    _, maker = _SKETCHES[name]  # first, since stored data must not choose what is imported
    return maker(importlib.import_module(name.rpartition(".")[0]), *data)
