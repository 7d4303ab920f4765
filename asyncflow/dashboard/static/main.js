// The address's fragment says which page to show: `#run=ID`, or the list's filters.

import { fill } from "./dom.js";
import { listPage } from "./list.js";
import { runPage } from "./run.js";
import { beginVisit } from "./visit.js";

function route() {
  const place = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  document.title = `${place.run ?? "Runs"} · asyncflow`;
  fill(document.querySelector("main"), (place.run ? runPage : listPage)(place, beginVisit()));
}

// The token has left a cookie by now, and should not be copied along with a link.
const address = new URL(location);
address.searchParams.delete("token");
history.replaceState(null, "", address);

addEventListener("hashchange", route);
route();
