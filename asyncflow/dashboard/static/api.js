// Talking to the server. Addresses are relative, so the dashboard works under any prefix.

const GIVE_UP_MILLISECONDS = 120_000;

export const query = (values) => new URLSearchParams(Object.entries(values).filter(([, value]) => value || value === 0));

export const runLink = (id) => `#${query({ run: id })}`;

export const valueLink = (id, which) => `api/value?${query({ id, ...which })}`;

async function request(address, options) {
  // A proxy whose session has run out redirects to its log-in, which only the whole page can follow.
  const patience = { redirect: "manual", signal: AbortSignal.timeout(GIVE_UP_MILLISECONDS) };
  const response = await fetch(address, { ...options, ...patience }).catch(() => {
    throw new Error("The server does not answer.");
  });
  if (response.type === "opaqueredirect") throw new Error("You are no longer logged in. Reload the page.");
  const isJson = response.headers.get("content-type")?.startsWith("application/json");
  if (response.ok && isJson) return response.json();
  const { error, type } = isJson ? await response.json() : { error: (await response.text()).slice(0, 200) };
  throw Object.assign(new Error(error || `The server answered ${response.status}.`), { type });
}

export const get = (name, values) => request(`api/${name}?${query(values)}`);

export const act = (body) =>
  request("api/action", { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body) });
