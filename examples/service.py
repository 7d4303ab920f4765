"""A web service that owns a runtime: start an export, watch its progress in the browser, and approve it.

Stop the service halfway and start it again: the export goes on where it was. The dashboard is at /dashboard/.
Nothing here asks who is calling, so put your own log-in in front before you serve it beyond this computer.

    pip install fastapi uvicorn
    uvicorn examples.service:app --timeout-graceful-shutdown 2      # then open http://127.0.0.1:8000
"""

import asyncio
import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import FastAPI, Header, Request
from fastapi.responses import HTMLResponse, JSONResponse, StreamingResponse
from pydantic import BaseModel, Field

from asyncflow import Event, Machine, RunConflict, RunFinished, RunNotFound, Runtime, fork, progress, wait
from asyncflow.dashboard import Dashboard


class Export(BaseModel):
    pages: int = Field(ge=1, le=1000)


class Decision(BaseModel):
    approved: bool


APPROVAL = Event("approval", bool)

export = Machine[Export, str]("export")


@export.task
async def render(page: int) -> int:
    await asyncio.sleep(0.1)  # stands for real work
    return page


@export.state
async def render_pages(request: Export) -> int:
    done = 0
    async for _ in fork(render, range(request.pages), limit=4):
        done += 1
        progress({"done": done, "of": request.pages})
    return done


@export.state(needs=(render_pages,))
async def publish(pages: int) -> str:
    return f"published {pages} pages" if await wait(APPROVAL) else "withdrawn"


runtime = Runtime(export, store=os.environ.get("ASYNCFLOW_STORE", "sqlite:///asyncflow.db"))


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with runtime:
        yield


app = FastAPI(lifespan=lifespan)
app.mount("/dashboard", Dashboard(runtime))


@app.exception_handler(RunNotFound)
@app.exception_handler(RunConflict)
@app.exception_handler(RunFinished)
async def refuse(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, 404 if isinstance(error, RunNotFound) else 409)


@app.post("/exports", status_code=202)
async def start(
    request: Export, idempotency_key: Annotated[str | None, Header(pattern=r"^[\w-]{1,99}$")] = None
) -> dict[str, str]:
    """A caller that repeats its Idempotency-Key gets the same export."""
    return {"id": (await runtime.start(export, request, id=idempotency_key)).id}


@app.get("/exports/{id}")
async def status(id: str) -> dict[str, Any]:
    status = (await (await runtime.get(id)).describe()).status
    return {"status": status, "ended": status in ("completed", "failed", "cancelled")}


@app.post("/exports/{id}/approval", status_code=202)
async def approve(id: str, decision: Decision) -> None:
    """The key makes a second click harmless. A rewind asks for a new decision, so it changes the key."""
    run = await runtime.get(id, export)
    rewinds = sum([event.kind == "rewound" async for event in run.history()])
    await run.signal(APPROVAL, decision.approved, key=f"decision-{rewinds}")


@app.get("/exports/{id}/progress")
async def follow(id: str, last_event_id: Annotated[int, Header(ge=0)] = 0) -> StreamingResponse:
    """Server-sent events. A browser that reconnects names the last one it had, and gets the rest."""
    run = await runtime.get(id, export)

    async def events() -> AsyncIterator[str]:
        count = last_event_id
        async for value in run.progress(after=count):
            count += 1
            yield f"id: {count}\ndata: {json.dumps(value)}\n\n"
        ending: dict[str, Any] = {"status": (await run.describe()).status}
        if ending["status"] == "completed":
            ending["result"] = await run.result()
        yield f"event: end\ndata: {json.dumps(ending)}\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")


PAGE = """<!doctype html>
<title>Exports</title>
<button id="start">Export 40 pages</button> <progress id="bar" value="0"></progress>
<button id="approve" disabled>Approve</button> <output id="outcome"></output>
<p id="trouble" role="alert"></p>
<script type="module">
  const [start, bar, approve, outcome, trouble] = document.querySelectorAll("[id]");
  let source;

  async function post(path, body) {
    const request = {method: "POST", headers: {"content-type": "application/json"}, body: JSON.stringify(body)};
    const response = await fetch(path, request).catch(() => null);
    const refusal = response ? `The server refused: ${await response.clone().text()}` : "The server does not answer.";
    trouble.textContent = response?.ok ? "" : refusal;
    return response?.ok && response.json();
  }

  // The export's id is in the address, so a reload finds it again.
  function follow() {
    const id = encodeURIComponent(location.hash.slice(1));
    let ending = "";
    const draw = () => {
      outcome.textContent = ending;
      start.disabled = Boolean(id) && !ending;
      approve.disabled = bar.value < 1 || Boolean(ending);
    };
    source?.close();
    bar.value = 0;
    draw();
    if (!id) return;
    // The browser connects again whenever the stream ends, so the page hears of a rewind or a retry too.
    source = new EventSource(`exports/${id}/progress`);
    const on = (name, change) => source.addEventListener(name, ({data}) => (change(JSON.parse(data)), draw()));
    on("message", ({done, of}) => (bar.value = done / of));
    on("end", ({status, result}) => (ending = result ?? status));
    source.onopen = async () => {
      trouble.textContent = "";
      if (ending && !(await (await fetch(`exports/${id}`)).json()).ended) ending = "";
      draw();
    };
    source.onerror = () => {
      const isRefused = source.readyState === EventSource.CLOSED;
      if (isRefused) [trouble.textContent, start.disabled] = ["The server cannot show this export.", false];
      else if (!ending) trouble.textContent = "The server does not answer. Trying again.";
    };
    approve.onclick = () => post(`exports/${id}/approval`, {approved: true});
  }

  start.onclick = async () => {
    start.disabled = true;
    const started = await post("exports", {pages: 40});
    if (started) location.hash = started.id;
    else start.disabled = false;
  };
  addEventListener("hashchange", follow);
  follow();
</script>
"""


@app.get("/", response_class=HTMLResponse)
async def page() -> str:
    return PAGE
