// Talking to the server. Addresses are relative, so the dashboard works under any prefix.

import { fill } from "./dom.js";

const POLL_MILLISECONDS = 1000;

export const query = (values) => new URLSearchParams(Object.entries(values).filter(([, value]) => value));

export const runLink = (id) => `#${query({ run: id })}`;

export const valueLink = (id, seq) => `api/value?${query({ id, seq })}`;

async function request(address, options) {
  const response = await fetch(address, options).catch(() => {
    throw new Error("The server does not answer.");
  });
  const isJson = response.headers.get("content-type")?.startsWith("application/json");
  if (response.ok && isJson) return response.json();
  const message = isJson ? (await response.json()).error : (await response.text()).slice(0, 200);
  throw Object.assign(new Error(message || `The server answered ${response.status}.`), { status: response.status });
}

export const get = (name, values) => request(`api/${name}?${query(values)}`);

export const act = (body) =>
  request("api/action", { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body) });

/** Call `refresh` now and then regularly, one call at a time, until `signal` aborts. Gives a way to call it early. */
export function poll(signal, refresh) {
  let wake;
  let wanted = true;
  (async () => {
    while (!signal.aborted) {
      const began = performance.now();
      if (wanted || !document.hidden) {
        wanted = false;
        const trouble = await refresh().then(() => "", (error) => error.message);
        if (!signal.aborted) fill(document.getElementById("trouble"), trouble);
      }
      if (wanted) continue;
      // A slow answer earns the server a longer rest.
      await new Promise((resolve) => {
        wake = resolve;
        setTimeout(resolve, Math.max(POLL_MILLISECONDS, 2 * (performance.now() - began)));
      });
    }
  })();
  return () => {
    wanted = true;
    wake?.();
  };
}
