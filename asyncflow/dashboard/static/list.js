// The list of runs.

import { get, poll, query, runLink } from "./api.js";
import { badge, button, duration, h, moment, region, table } from "./dom.js";

const STATUSES = ["running", "waiting", "blocked", "failed", "completed", "cancelled"];
const ENDED = ["failed", "completed", "cancelled"];

export function listPage(place, signal) {
  const link = (changes) => `#${query({ ...place, before: null, ...changes })}`;
  const go = (changes) => (location.hash = link(changes));

  const row = (run) =>
    h("tr", {},
      h("td.id", {}, h("a", { href: runLink(run.id) }, run.id)),
      h("td.name", {}, h("a.quiet", { href: link({ machine: run.machine, id: null }) }, run.machine)),
      h("td", {}, badge(run.status)),
      h("td.wide", { title: run.reason }, run.reason),
      h("td.soft", {}, moment(run.created)),
      h("td.soft", {}, ENDED.includes(run.status) && duration(run.updated - run.created)));

  const isFiltered = Object.keys(place).length > 0;
  const runs = region("div.card", ({ runs, more }) => [
    runs.length
      ? h("div.scroll", {}, table(["Run", "Machine", "Status", "Reason", "Started", "Took"], runs.map(row)))
      : h("p.empty", {}, isFiltered ? "No run fits these filters." : "No runs yet. Start one with asyncflow start."),
    (more || place.before) &&
      h("footer", {},
        button("Newest", () => go({}), !place.before),
        button("Older", () => go({ before: runs.at(-1).number }), !more)),
  ]);
  poll(signal, async () => runs.show(await get("runs", place)));

  const tab = (status) =>
    h("a", { href: link({ status, id: null }), "aria-current": status === place.status && "page" }, status ?? "all");
  const field = (name, label) =>
    h("input", { type: "search", name, placeholder: label, "aria-label": label, value: place[name] });
  const onsubmit = (event) => {
    event.preventDefault();
    go(Object.fromEntries(new FormData(event.target)));
  };
  return [
    h("h1", {}, "Runs"),
    h("div.toolbar", {},
      h("nav.tabs", { "aria-label": "Status" }, [undefined, ...STATUSES].map(tab)),
      h("form", { onsubmit }, field("machine", "Machine"), field("id", "Run id"), h("button", {}, "Filter"))),
    runs,
  ];
}
