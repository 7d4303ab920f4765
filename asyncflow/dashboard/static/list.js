// The list of runs.

import { get, runLink } from "./api.js";
import { h, region } from "./dom.js";
import { filters, listLink } from "./filters.js";
import { duration, moment } from "./format.js";
import { badge, button, table } from "./parts.js";
import { poll } from "./poll.js";

const ENDED = ["failed", "completed", "cancelled"];

/** A run that waits or was cancelled may have a failure all the same, which its status does not show. */
export function reasonCell({ status, reason, due }) {
  const hidesFailure = status !== "failed" && / failed with /.test(reason);
  const until = status === "waiting" && due > 0 && !hidesFailure && [reason ? " (due " : "(due ", moment(due), ")"];
  return h(hidesFailure ? "td.why.bad" : "td.why", {}, h("div", { title: reason }, reason, until));
}

function nothing(place, elsewhere) {
  if (elsewhere) {
    return ["The run ", h("a", { href: runLink(elsewhere.id) }, elsewhere.id),
      ` does not fit the other filters. It is a ${elsewhere.status} run of ${elsewhere.machine}.`];
  }
  return Object.keys(place).length ? "No run fits these filters." : "No runs yet. Start one with asyncflow start.";
}

export function listPage(place, visit) {
  const go = (changes) => (location.hash = listLink(place, changes));
  const row = (run) =>
    h("tr", { key: run.id },
      h("td.id", {}, h("a", { id: `run-${run.number}`, href: runLink(run.id) }, run.id)),
      h("td.name", {}, h("a.quiet", { href: listLink(place, { machine: run.machine, id: null }) }, run.machine)),
      h("td.status", {}, badge(run.status)),
      reasonCell(run),
      h("td.soft", { "data-label": "started" }, moment(run.created)),
      h("td.soft", { "data-label": ENDED.includes(run.status) ? run.status : "updated" }, moment(run.updated)),
      h("td.soft.took", {}, ENDED.includes(run.status) && duration(run.updated - run.created)));

  const headings = ["Run", "Machine", "Status", "Reason", "Started", ENDED.includes(place.status) ? "Ended" : "Updated", "Took"];
  const runs = region("div.card", ({ runs, more, elsewhere }) => [
    runs.length ? h("div.scroll", {}, table("runs", headings, runs.map(row))) : h("p.empty", {}, nothing(place, elsewhere)),
    place.status === "failed" &&
      h("p.note", {}, "A run with a failed state is listed as ", h("a", { href: listLink(place, { status: "waiting" }) }, "waiting"),
        ", with that failure as its reason, for as long as its other states wait."),
    (more || place.before) &&
      h("footer", {},
        button("Newest", () => go({}), !place.before),
        button("Older", () => go({ before: runs.at(-1).number }), !more)),
  ]);
  poll(visit, async () => runs.show(await get("runs", place)));
  return [h("h1", {}, "Runs"), filters(place), runs];
}
