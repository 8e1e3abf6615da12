// Polls the server while the tab is in view, and asks for a key when the server does.

import { showCache, showHealth, showSpeculation } from "./answers.js";
import { ApiError, call, hasKey, setKey } from "./api.js";
import { showCharts } from "./charts.js";
import { byId, setText } from "./dom.js";
import { clearChat, offerChat } from "./playground.js";
import { showEvents, showReplicas } from "./replicas.js";

const POLL_MS = 2000;
const TIMEOUT_MS = 8000;
const POSSIBLE_KEY = /^[\x21-\x7e]+$/;

const main = document.querySelector("main");
const [choice, unlock, problem] = ["model", "unlock", "problem"].map(byId);
let latest = null;
let timer = 0;
let polls = 0;

function show(data) {
  latest = data;
  const names = data.models.map((model) => model.name);
  if (JSON.stringify(names) !== JSON.stringify([...choice.options].map((option) => option.value))) {
    choice.replaceChildren(...names.map((name) => new Option(name, name)));
    choice.selectedIndex = Math.max(0, data.models.findIndex((model) => model.task === "generate"));
  }
  const model = data.models[choice.selectedIndex];
  document.title = `${showHealth(data)} · Caravan`;
  showReplicas(data);
  showEvents(data);
  if (!model) return;
  showCache(model, data.status);
  showSpeculation(model);
  showCharts(model);
  offerChat(model, data.policy);
}

function setLocked(locked) {
  unlock.hidden = !locked;
  main.hidden = byId("model-choice").hidden = locked || !latest;
  byId("forget").hidden = locked || !hasKey();
}

function setProblem(text) {
  setText(problem, text);
  problem.hidden = !text;
  main.classList.toggle("stale", Boolean(text));
}

function askForKey(refused) {
  setKey(null);
  setProblem("");
  setLocked(true);
  document.title = "Caravan";
  byId("key-note").textContent = refused ? "The server does not accept that key." : "It is kept until this tab closes.";
  byId("key").focus();
}

async function poll() {
  clearTimeout(timer);
  const turn = ++polls;
  const data = await call("dashboard/data", AbortSignal.timeout(TIMEOUT_MS))
    .then((response) => response.json())
    .catch((error) => error);
  if (turn !== polls) return; // a later poll has taken over
  if (data instanceof ApiError && data.status === 401) {
    askForKey(hasKey());
    return;
  }
  if (!document.hidden) timer = setTimeout(poll, POLL_MS);
  if (data instanceof Error) {
    const cause = data instanceof ApiError ? data.message : "the server does not answer";
    setProblem(`No live data: ${cause}. Trying again.`);
    document.title = "No data · Caravan";
  } else {
    setProblem("");
    show(data);
  }
  setLocked(false);
}

unlock.addEventListener("submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  byId("key").value = "";
  if (POSSIBLE_KEY.test(key)) {
    setKey(key);
    poll();
  } else {
    askForKey(true);
  }
});
byId("forget").addEventListener("click", () => {
  clearChat();
  setKey(null);
  poll();
});
choice.addEventListener("change", () => show(latest));
document.addEventListener("visibilitychange", () => {
  if (!document.hidden && unlock.hidden) poll();
});
poll();
