// Keeping a page up to date, and saying so when it is not.

import { fill } from "./dom.js";
import { moment } from "./format.js";

const POLL_MILLISECONDS = 1000;
const SLOW_MILLISECONDS = 4000;
const SELDOM_TIMES = 20;
const SELDOM_MILLISECONDS = 30_000;

/** Call `refresh` now and then regularly, one call at a time, until the visit ends. Gives a way to call it early. */
export function poll({ signal, drawn }, refresh) {
  let wake, answered, said;
  let wanted = true;

  function warn(trouble) {
    if (signal.aborted || trouble === said) return;
    said = trouble;
    fill(document.getElementById("trouble"), trouble, trouble && answered && [" This page is from ", moment(answered), "."]);
  }

  async function once() {
    const slow = setTimeout(warn, SLOW_MILLISECONDS, "The server is slow to answer.");
    try {
      await refresh();
      answered = Date.now() / 1000;
      warn("");
      drawn();
    } catch (error) {
      warn(error.message);
    }
    clearTimeout(slow);
  }

  (async () => {
    while (!signal.aborted) {
      const began = performance.now();
      if (wanted || !document.hidden) {
        wanted = false;
        await once();
      }
      if (wanted) continue;
      // A slow answer earns the server a longer rest.
      await new Promise((resolve) => {
        wake = resolve;
        setTimeout(resolve, Math.min(Math.max(POLL_MILLISECONDS, 2 * (performance.now() - began)), SLOW_MILLISECONDS));
      });
    }
  })();
  return () => {
    wanted = true;
    wake?.();
  };
}

/** For what may cost the server much: `read` is called again only after many times as long as it took, or on `forget()`. */
export function seldom(read) {
  let last, due = 0;
  const reading = async () => {
    const began = performance.now();
    if (began < due) return last;
    const mine = (due = began);
    last = await read();
    if (due === mine) due = began + Math.min(SELDOM_TIMES * (performance.now() - began), SELDOM_MILLISECONDS);
    return last;
  };
  reading.forget = () => (due = 0);
  return reading;
}
