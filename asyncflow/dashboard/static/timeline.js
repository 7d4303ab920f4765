// When each state and step began and ended.

import { runLink } from "./api.js";
import { duration, h } from "./dom.js";
import { stepName } from "./graph.js";

export function timeline(boxes, start, end) {
  const percent = (seconds) => `${Math.max(0, (100 * seconds) / Math.max(end - start, 0.001))}%`;
  const lane = (item, isStep) => {
    const began = item.began ?? start;
    const took = (item.ended ?? end) - began;
    const name = isStep ? stepName(item) : item.name;
    return h(isStep ? "div.lane.nested" : "div.lane", {},
      item.child ? h("a", { href: runLink(item.child) }, name) : h("span", { title: name }, name),
      h("div.track", {}, h("span", { "data-status": item.status, style: { left: percent(began - start), width: percent(took) } })),
      h("small", {}, item.began !== null && duration(took)));
  };
  const begun = boxes.filter((box) => box.kind !== "event" && (box.began !== null || box.steps.length));
  if (!begun.length) return h("p.empty", {}, "No state has begun.");
  begun.sort((a, b) => a.began - b.began);
  return begun.map((box) => [lane(box, false), box.steps.map((step) => lane(step, true))]);
}
