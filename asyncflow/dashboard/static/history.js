// A run's events, a page at a time, newest first.

import { get, valueLink } from "./api.js";
import { button, card, h, moment, number, region, table } from "./dom.js";

export function historyCard(id, refresh) {
  const trail = []; // the newest event of each page that was turned to; empty while following the run
  let loaded;
  const turn = (change) => () => {
    change();
    refresh();
  };
  const row = (event) =>
    h("tr", {},
      h("td.soft", {}, h("a", { href: valueLink(id, event.seq), target: "_blank", title: "The whole value" }, event.seq)),
      h("td.soft", {}, moment(event.time)),
      h("td", {}, h("span.kind", { "data-kind": event.kind }, event.kind)),
      h("td.name", { title: event.state }, event.state),
      h("td.wide.code", {}, event.value));
  const page = region("div", (events, total, isFirst) => [
    h("div.scroll", {}, table(["#", "Time", "Event", "State", "Value"], events.map(row))),
    h("footer", {},
      h("span", {}, `${number(events[0].seq)} to ${number(events.at(-1).seq)} of ${number(total)}`),
      button("Newer", turn(() => trail.pop()), isFirst),
      button("Older", turn(() => trail.push(events.at(-1).seq - 1)), events.at(-1).seq === 1)),
  ]);
  const jump = h("input", { type: "number", min: 1, placeholder: "Go to event", "aria-label": "Go to event" });
  jump.addEventListener("change", turn(() => jump.valueAsNumber >= 1 && trail.push(Math.floor(jump.valueAsNumber))));

  const element = card("History", jump, page);
  element.update = async (total) => {
    const seq = Math.min(trail.at(-1) ?? total, total);
    if (loaded?.seq !== seq) loaded = { seq, events: await get("history", { id, seq }) };
    if (loaded.events.length) page.show(loaded.events, total, !trail.length);
  };
  return element;
}
