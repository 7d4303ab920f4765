// Building the page. Data only ever becomes text nodes and attribute values, never markup.

import { patch } from "./patch.js";

const HIDDEN = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]/g;

function spelled(character) {
  const code = character.charCodeAt(0).toString(16);
  return code.length > 2 ? `\\u${code}` : `\\x${code.padStart(2, "0")}`;
}

function nodes(children) {
  return children
    .flat(Infinity)
    .filter((child) => child || child === 0)
    .map((child) => (child instanceof Node ? child : new Text(String(child).replace(HIDDEN, spelled))));
}

/** `h("a.button", {href}, "text")`. Falsy children are left out. A `key` tells an element from its siblings. */
export function h(selector, { key, style, ...attributes } = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = ["svg", "path"].includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  Object.assign(element.style, style);
  element.key = `${selector} ${key ?? ""}`;
  element.handlers = {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = element.handlers[name] = value || null;
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  element.append(...nodes(children));
  return element;
}

export function fill(element, ...children) {
  element.replaceChildren(...nodes(children));
}

/** A part of the page that `show(...data)` draws. Only what differs is touched, so focus, clicks and selections survive. */
export function region(selector, draw, attributes) {
  const element = h(selector, attributes);
  let drawn;
  element.show = (...data) => {
    const key = JSON.stringify(data);
    if (key !== drawn) patch(element, nodes([draw(...data)]));
    drawn = key;
  };
  return element;
}
