// The page of one run.

import * as actions from "./actions.js";
import { get, poll, runLink, valueLink } from "./api.js";
import { badge, button, card, dot, duration, fill, h, moment, number, region } from "./dom.js";
import { graph } from "./graph.js";
import { historyCard } from "./history.js";
import { timeline } from "./timeline.js";

const FINAL = ["completed", "cancelled"];
const HEADLINES = { waiting: "Why it waits", failed: "Why it failed", blocked: "Why it is blocked", running: "Now" };
const OUTCOMES = { failed: "failed", retrying: "will be tried again", handled: "the run went on" };

function reasons(status, reason, states) {
  if (!reason && !states.length) return null;
  const line = (state) =>
    h("li", {}, dot(state.status), h("code", {}, state.name), " ",
      state.waits_for ? `${state.status === "failed" ? "failed with" : "waits for"} ${state.waits_for}` : "is running");
  return h("section.reason", { "data-status": status, "aria-label": "Reason" },
    h("h2", {}, HEADLINES[status]),
    h("p", {}, reason),
    states.length > 0 && h("details", {}, h("summary", {}, "Unfinished states"), h("ul", {}, states.map(line))));
}

function failures(faults) {
  const entry = (fault, index) =>
    h("details.fault", { open: index === 0 && fault.outcome !== "handled" },
      h("summary", {}, h("strong.bad", {}, fault.type), h("span", {}, fault.message), h("small", {}, `${fault.state} · ${OUTCOMES[fault.outcome]}`)),
      h("pre", {}, fault.traceback || fault.message));
  return faults.length > 0 && card("Errors", null, faults.map(entry));
}

export function runPage({ run: id }, signal) {
  let run;
  let selected = null;

  const heading = region("div.heading", (machine, status, created, parent, awaited, canRetry) => [
    h("div", {},
      h("div.headline", {}, h("h1", {}, id), badge(status)),
      h("p.facts", {},
        h("a", { href: `#${new URLSearchParams({ machine })}` }, machine),
        h("span", {}, "started ", moment(created)),
        parent && h("span", {}, "child of ", h("a", { href: runLink(parent) }, parent)))),
    h("div.actions", {},
      button("Signal", () => actions.signal(id, awaited, refresh), FINAL.includes(status)),
      button("Retry", () => actions.retry(id, refresh), !canRetry),
      button("Cancel", () => actions.cancel(id, refresh), FINAL.includes(status))),
  ]);
  const why = region("div", reasons);
  const errors = region("div", failures);

  const select = (place) => {
    selected = place === selected ? null : place;
    draw();
  };
  const picture = region("div.graph", (boxes, place) =>
    boxes.length ? graph(boxes, place, select) : h("p.empty", {}, "The graph appears once a worker has taken the run up."));
  const hint = region("small", (undrawn) => (undrawn ? `${number(undrawn)} more states are not drawn` : "Select a state for its value"));
  const lanes = region("div.timeline", timeline);
  const span = region("small", duration);

  const value = (title, text, seq, extra) =>
    h("div.value", {},
      h("h3", {}, h("span", {}, title), seq && h("a", { href: valueLink(id, seq), target: "_blank" }, "in full"), extra),
      h("pre", {}, text));
  const values = region("div", (box, canRewind, input, progress, result, resultSeq) => [
    box && value(box.name, box.value ?? `(${box.status})`, box.seq,
      box.kind === "state" && canRewind && button("Rewind", () => actions.rewind(id, box.name, refresh))),
    result && value("Result", result, resultSeq),
    progress && value("Progress", progress),
    input && value("Input", input, 1),
  ]);
  const history = historyCard(id, () => refresh());

  function draw() {
    const hasEnded = [...FINAL, "failed"].includes(run.status);
    const end = hasEnded ? run.updated : Math.max(run.updated, Date.now() / 1000);
    const canRetry = ["failed", "blocked"].includes(run.status) || run.states.some((state) => state.status === "failed");
    heading.show(run.machine, run.status, run.created, run.parent, run.awaited, canRetry);
    why.show(run.status, run.reason, run.states);
    errors.show(run.failures);
    picture.show(run.graph, selected);
    hint.show(run.undrawn);
    lanes.show(run.graph, run.created, end);
    span.show(end - run.created);
    values.show(run.graph[selected], run.status !== "cancelled", run.input, run.progress, run.result, run.result && run.events);
  }

  const page = h("div.run", {}, h("p.empty", {}, "Reading the run…"));
  const refresh = poll(signal, async () => {
    try {
      run = await get("run", { id });
    } catch (error) {
      if (error.status !== 404) throw error;
      return fill(page, h("p.empty", {}, error.message));
    }
    if (!page.contains(heading)) {
      const pair = h("div.pair", {}, card("Timeline", span, lanes), card("Values", null, values));
      fill(page, heading, why, errors, card("Graph", hint, picture), pair, history);
    }
    draw();
    await history.update(run.events);
  });
  return page;
}
