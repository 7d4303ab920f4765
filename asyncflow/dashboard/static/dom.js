// Building the page. Data only ever becomes text nodes and attribute values, never markup.

const HIDDEN = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]/g;

function spelled(character) {
  const code = character.charCodeAt(0).toString(16);
  return code.length > 2 ? `\\u${code}` : `\\x${code.padStart(2, "0")}`;
}

function nodes(children) {
  return children
    .flat(Infinity)
    .filter((child) => child || child === 0)
    .map((child) => (child instanceof Node ? child : String(child).replace(HIDDEN, spelled)));
}

/** `h("a.button", {href}, "text")`. Falsy children are left out. */
export function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = ["svg", "path"].includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  element.append(...nodes(children));
  return element;
}

export function fill(element, ...children) {
  element.replaceChildren(...nodes(children));
}

/** A part of the page that is redrawn only when its data changes, so that selections and focus survive polling. */
export function region(selector, draw) {
  const element = h(selector);
  let drawn;
  element.show = (...data) => {
    const key = JSON.stringify(data);
    if (key === drawn) return;
    drawn = key;
    const opened = [...element.querySelectorAll("details")].map((details) => details.open);
    fill(element, draw(...data));
    element.querySelectorAll("details").forEach((details, index) => (details.open ||= opened[index]));
  };
  return element;
}

export const card = (title, extra, ...body) =>
  h("section.card", { "aria-label": title }, h("header", {}, h("h2", {}, title), extra), body);

export const badge = (status) => h("span.badge", { "data-status": status }, status);

export const dot = (status) => h("span.dot", { "data-status": status, role: "img", "aria-label": status });

export const table = (headings, rows) =>
  h("table", {}, h("thead", {}, h("tr", {}, headings.map((text) => h("th", {}, text)))), h("tbody", {}, rows));

export const button = (text, onclick, disabled = false) => h("button", { type: "button", onclick, disabled }, text);

export const number = (value) => value.toLocaleString();

export function duration(seconds) {
  if (seconds < 1) return `${Math.max(0, Math.round(seconds * 1000))} ms`;
  if (seconds < 60) return `${seconds.toFixed(1)} s`;
  const [size, large, small, unit] =
    seconds < 3600 ? [60, "min", "s", 1] : seconds < 86400 ? [3600, "h", "min", 60] : [86400, "d", "h", 3600];
  return `${Math.floor(seconds / size)} ${large} ${Math.floor((seconds % size) / unit)} ${small}`;
}

const MOMENT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium", hourCycle: "h23" });

export function moment(seconds) {
  const date = new Date(seconds * 1000);
  return h("time", { datetime: date.toISOString(), title: date.toISOString() }, MOMENT.format(date));
}
