// The dialogs that change a run. Each stays open, with the server's reason, if it is refused.

import { act } from "./api.js";
import { button, fill, h } from "./dom.js";

function ask(title, verb, body, request, done) {
  const refusal = h("p.bad", { role: "alert" });
  const submit = h("button.primary", {}, verb);
  const onsubmit = async (event) => {
    event.preventDefault();
    submit.disabled = true;
    try {
      await act({ ...request, ...Object.fromEntries(new FormData(event.target)) });
      dialog.close();
      done();
    } catch (error) {
      fill(refusal, error.message);
    }
    submit.disabled = false;
  };
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() },
    h("form", { onsubmit }, h("h2", {}, title), body, refusal, h("footer", {}, button("Close", () => dialog.close()), submit)));
  document.querySelector("main").append(dialog);
  dialog.showModal();
}

export function signal(id, awaited, done) {
  const fields = [
    h("label", {}, "Event", h("input", { name: "event", required: true, list: "awaited", value: awaited[0], autocomplete: "off" })),
    h("datalist", { id: "awaited" }, awaited.map((value) => h("option", { value }))),
    h("label", {}, "Value, as JSON", h("textarea", { name: "value", rows: 4, placeholder: "null", autofocus: awaited.length > 0 })),
  ];
  ask("Send a signal", "Send", fields, { action: "signal", id }, done);
}

export function cancel(id, done) {
  const text = h("p", {}, "The run and its children stop, and their clean-up runs. This cannot be undone.");
  ask("Cancel this run?", "Cancel the run", text, { action: "cancel", id }, done);
}

export function retry(id, done) {
  const text = h("p", {}, "Only what failed runs again, with the code that the workers have now.");
  ask("Retry this run?", "Retry what failed", text, { action: "retry", id }, done);
}

export function rewind(id, state, done) {
  const text = h("p", {}, `${state} and everything downstream of it run afresh, and repeat their effects.`);
  ask("Rewind this run?", "Rewind the run", text, { action: "rewind", id, state }, done);
}
