// A run's states in columns, each to the right of what it needs.

import { dot, fill, h, number } from "./dom.js";

const SHOWN_STEPS = 5;

export const stepName = (step) => (step.kind === "call" ? step.name : `${step.kind} ${step.name}`);

function progress({ done, failed, running, total, exact }, name) {
  // While the source may have more, part of the bar stays empty.
  const share = (count) => ({ width: `${((exact ? 100 : 75) * count) / (total || 1)}%` });
  const part = (status, count) => count > 0 && h("span", { "data-status": status, style: share(count) });
  const attributes = { role: "progressbar", "aria-label": name, "aria-valuenow": done, "aria-valuemax": total };
  return h("div.tally", {},
    h(exact ? "div.bar" : "div.bar.open", attributes, part("completed", done), part("failed", failed), part("running", running)),
    h("div.counts", {},
      h("span", {}, `${number(done)} of ${number(total)}${exact ? "" : "+"}`),
      failed > 0 && h("span.bad", {}, `${number(failed)} failed`),
      running > 0 && h("span", {}, `${number(running)} open`)));
}

function drawBox(box, isSelected, onclick) {
  const steps = box.steps.filter((step, index) => step.tally || index >= box.steps.length - SHOWN_STEPS);
  return h(`button.box.${box.kind}`, { type: "button", "data-status": box.status, "aria-pressed": String(isSelected), onclick },
    h("div.title", {}, dot(box.status), h("strong", { title: box.name }, box.name), box.kind !== "event" && h("small", {}, box.status)),
    box.tally && progress(box.tally, box.name),
    steps.map((step) => [
      h("div.step", {}, dot(step.status), h("span", {}, stepName(step))),
      step.tally && progress(step.tally, step.name),
    ]));
}

function depthsOf(boxes) {
  const depths = [];
  const depth = (place) => {
    if (depths[place] === undefined) {
      depths[place] = 0; // folded states may need each other
      depths[place] = Math.max(-1, ...boxes[place].after.map(depth)) + 1;
    }
    return depths[place];
  };
  return boxes.map((_, place) => depth(place));
}

/** An arrow goes straight on and bends at the end, or else over the top of the boxes that are `between`. */
function curve(from, to, between) {
  const [x1, y1] = [from.offsetLeft + from.offsetWidth, from.offsetTop + from.offsetHeight / 2];
  const [x2, y2] = [to.offsetLeft - 2, to.offsetTop + to.offsetHeight / 2];
  const isClear = between.every((box) => y1 < box.offsetTop - 6 || y1 > box.offsetTop + box.offsetHeight + 6);
  const way = isClear
    ? `H${x2 - 46}C${x2 - 23} ${y1} ${x2 - 29} ${y2} ${x2 - 6} ${y2}`
    : `q16 0 16 -12V24q0 -10 10 -10H${x2 - 30}q10 0 10 10V${y2 - 10}q0 10 10 10`;
  return `M${x1} ${y1}${way}H${x2}m-5 -4l5 4l-5 4`;
}

export function graph(boxes, selected, select) {
  const depths = depthsOf(boxes);
  const elements = boxes.map((box, place) => drawBox(box, place === selected, () => select(place)));
  const columns = [...new Set(depths)].sort((a, b) => a - b);
  const edges = h("svg", { "aria-hidden": "true" });
  const canvas = h("div.canvas", {}, edges,
    columns.map((column) => h("div.column", {}, elements.filter((_, place) => depths[place] === column))));
  const between = (from, to) => elements.filter((_, place) => depths[from] < depths[place] && depths[place] < depths[to]);
  const observer = new ResizeObserver(() => {
    if (!canvas.isConnected) return observer.disconnect();
    fill(edges, boxes.map((box, to) => box.after.map((from) =>
      h("path", { d: curve(elements[from], elements[to], between(from, to)), "data-status": boxes[from].status }))));
  });
  observer.observe(canvas);
  return canvas;
}
