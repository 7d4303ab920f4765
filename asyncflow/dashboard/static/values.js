// A run's input, progress, published values and result, and the value of what is selected in its graph.

import { rewind } from "./actions.js";
import { valueLink } from "./api.js";
import { h } from "./dom.js";
import { button, newTab } from "./parts.js";

export function values(run, box, refresh, searchHistory) {
  const value = (key, title, text, which, ...extra) =>
    h("div.value", { key },
      h("h3", {}, h("span", {}, title), which && newTab(valueLink(run.id, which), "in full"), extra),
      h("pre", { tabindex: 0 }, text));
  const canRewind = run.status !== "cancelled" && !run.cancelling;
  return [
    box && value(`${box.kind} ${box.name}`, box.name, box.value ?? `(${box.status})`, box.value && { event: box.output },
      box.kind === "state" && [
        button("Events", () => searchHistory({ state: box.name })),
        canRewind && button("Rewind", () => rewind(run, box.name, refresh)),
      ]),
    run.result && value("result", "Result", run.result, { of: "result" }),
    ...Object.entries(run.published).map(([name, text]) => value(`published ${name}`, `Published ${name}`, text, { published: name })),
    run.more_published > 0 && h("p", { key: "more published" }, `and ${run.more_published} more published values`),
    run.progress && value("progress", "Progress", run.progress, { of: "progress" }),
    run.input && value("input", "Input", run.input, { event: "<input>" }),
  ];
}
