// The form that asks for an API key.

import { currentKey, setKey } from "./api.js";
import { byId, element } from "./dom.js";

const POSSIBLE_KEY = /^[\x21-\x7e]+$/;

const form = byId("unlock");
const label = Object.assign(element("label", "", "API key"), { htmlFor: "key" });
const input = Object.assign(element("input"), { id: "key", type: "password", autocomplete: "off", required: true });
const note = Object.assign(element("p", "muted"), { id: "key-note", role: "status" });
input.setAttribute("aria-describedby", note.id);
form.append(
  element("h2", "", "This server needs an API key"),
  label,
  element("div", "row", input, element("button", "primary", "Open")),
  note,
);

/** Drops the key that the tab has, which the server has just refused. */
export function askForKey(refused = Boolean(currentKey())) {
  setKey(null);
  form.hidden = false;
  note.textContent = refused ? "The server does not accept that key." : "It is kept until this tab closes.";
  input.focus();
}

export function onKey(tryKey) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    const key = input.value.trim();
    input.value = "";
    if (!POSSIBLE_KEY.test(key)) return askForKey(true);
    setKey(key);
    tryKey();
  });
}
