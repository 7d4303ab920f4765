// Talking to the server. Addresses are relative, so the dashboard works under any prefix.

const GIVE_UP_MILLISECONDS = 120_000;
const JSON_TYPE = "application/json";

/** An array gives its name once for each of its values. */
export const query = (values) =>
  new URLSearchParams(Object.entries(values)
    .flatMap(([name, value]) => [value].flat().map((each) => [name, each]))
    .filter(([, value]) => value || value === 0));

export const runLink = (id) => `#${query({ run: id })}`;

export const valueLink = (id, which) => `api/value?${query({ id, ...which })}`;

const refusal = ({ error, type, status }) => Object.assign(new Error(error), { type, status });

function unanswered() {
  throw new Error("The server does not answer.");
}

async function request(address, type, options) {
  // A proxy whose session has run out redirects to its log-in, which only the whole page can follow.
  const patience = { redirect: "manual", signal: AbortSignal.timeout(GIVE_UP_MILLISECONDS) };
  const response = await fetch(address, { ...patience, ...options }).catch(unanswered);
  if (response.type === "opaqueredirect") throw new Error("You are no longer logged in. Reload the page.");
  const is = (type) => response.headers.get("content-type")?.startsWith(type);
  if (response.ok && is(type)) return response;
  const said = is(JSON_TYPE) ? await response.json() : { error: (await response.text()).slice(0, 200) };
  throw refusal({ ...said, status: response.status, error: said.error || `The server answered ${response.status}.` });
}

const posting = (body) => ({ method: "POST", headers: { "content-type": JSON_TYPE }, body: JSON.stringify(body) });

export const get = async (name, values = {}) => (await request(`api/${name}?${query(values)}`, JSON_TYPE)).json();

export const act = async (body) => (await request("api/action", JSON_TYPE, posting(body))).json();

/** Gives each progress of an action on many runs, and throws unless the server says that it has finished. */
export async function* actOnAll(body, signal) {
  const response = await request("api/bulk", "application/x-ndjson", { ...posting(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(unanswered);
    if (done) unanswered();
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const said of lines.map((line) => JSON.parse(line))) {
      if (said.error) throw refusal(said);
      if (said.finished) return;
      yield said;
    }
  }
}
