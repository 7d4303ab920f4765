// Numbers and times, as people read them.

import { h } from "./dom.js";

const MOMENT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium", hourCycle: "h23" });

export const number = (value) => value.toLocaleString();

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export function duration(seconds) {
  if (seconds < 1) return `${Math.max(0, Math.round(seconds * 1000))} ms`;
  if (seconds < 60) return `${seconds.toFixed(1)} s`;
  const [size, large, small, unit] =
    seconds < 3600 ? [60, "min", "s", 1] : seconds < 86400 ? [3600, "h", "min", 60] : [86400, "d", "h", 3600];
  return `${Math.floor(seconds / size)} ${large} ${Math.floor((seconds % size) / unit)} ${small}`;
}

export function moment(seconds) {
  const date = new Date(seconds * 1000);
  return h("time", { datetime: date.toISOString(), title: date.toISOString() }, MOMENT.format(date));
}
