// The address's fragment says which page to show: `#run=ID`, `#page=NAME`, or the list's filters.

import { backlogPage } from "./backlog.js";
import { fill } from "./dom.js";
import { listPage } from "./list.js";
import { runPage } from "./run.js";
import { schedulesPage } from "./schedules.js";
import { beginVisit } from "./visit.js";

const PAGES = new Map([["backlog", backlogPage], ["schedules", schedulesPage]]);

function route() {
  const given = new URLSearchParams(location.hash.slice(1));
  const { page, ...place } = { ...Object.fromEntries(given), label: given.getAll("label").filter(Boolean) };
  const section = PAGES.has(page) ? page : "runs";
  for (const link of document.querySelectorAll("[data-page]")) link.ariaCurrent = link.dataset.page === section ? "page" : null;
  document.title = `${place.run ?? document.querySelector(".top [aria-current]").text} · asyncflow`;
  fill(document.querySelector("main"), (PAGES.get(page) ?? (place.run ? runPage : listPage))(place, beginVisit()));
}

// The token has left a cookie by now, and should not be copied along with a link.
const address = new URL(location);
address.searchParams.delete("token");
history.replaceState(null, "", address);

addEventListener("hashchange", route);
route();
