// The list's filters. They are all in the address, so a filtered list can be shared.

import { query } from "./api.js";
import { h } from "./dom.js";

const STATUSES = ["running", "waiting", "blocked", "failed", "completed", "cancelled"];
const FIELDS = { machine: "Machine", id: "Run id" };

/** The address of the list's first page, with some filters changed. */
export const listLink = (place, changes) => `#${query({ ...place, before: null, ...changes })}`;

export function filters(place) {
  const tab = (status) =>
    h("a", { id: `tab-${status}`, href: listLink(place, { status }), "aria-current": status === place.status && "page" }, status ?? "all");
  const field = ([name, label]) =>
    h("input", { id: `filter-${name}`, type: "search", name, placeholder: label, "aria-label": label, value: place[name] });
  const onsubmit = (event) => {
    event.preventDefault();
    location.hash = listLink(place, Object.fromEntries(new FormData(event.target)));
  };
  return h("div.toolbar", {},
    h("nav.tabs", { "aria-label": "Status" }, [undefined, ...STATUSES].map(tab)),
    h("form", { onsubmit, role: "search" }, Object.entries(FIELDS).map(field), h("button", { id: "filter" }, "Filter")));
}
