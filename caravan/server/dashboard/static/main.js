// Polls the server while the tab is in view, and asks for a key when the server does.

import { showCache, showHealth, showNoData, showSpeculation } from "./answers.js";
import { ApiError, call, currentKey, setKey } from "./api.js";
import { showCharts } from "./charts.js";
import { byId, setText } from "./dom.js";
import { forgetChat, offerChat } from "./playground.js";
import { showEvents, showReplicas } from "./replicas.js";
import { recall, remember } from "./storage.js";
import { askForKey, onKey } from "./unlock.js";

const POLL_MS = 2000;
const TIMEOUT_MS = 8000;

const main = document.querySelector("main");
const [choice, unlock, problem] = ["model", "unlock", "problem"].map(byId);
let latest = null;
let timer = 0;
let polls = 0;

function show(data) {
  const names = data.models.map((model) => model.name);
  if (JSON.stringify(names) !== JSON.stringify([...choice.options].map((option) => option.value))) {
    const chosen = choice.value || recall("model");
    choice.replaceChildren(...names.map((name) => new Option(name, name)));
    choice.selectedIndex = Math.max(0, data.models.findIndex((model) => model.task === "generate"));
    if (names.includes(chosen)) choice.value = chosen;
  }
  document.title = `${showHealth(data)} · Caravan`;
  showReplicas(data);
  showEvents(data);
  showModel(data);
}

function showModel(data) {
  const model = data.models[choice.selectedIndex];
  if (!model) return;
  showCache(model, data.status);
  showSpeculation(model);
  showCharts(model);
  offerChat(model, data);
}

function setLocked(locked) {
  unlock.hidden = !locked;
  main.hidden = byId("model-choice").hidden = locked || !latest;
  byId("forget").hidden = locked || !currentKey();
}

function setProblem(text) {
  setText(problem, text);
  problem.hidden = !text;
  main.classList.toggle("stale", Boolean(text));
}

async function poll() {
  clearTimeout(timer);
  const turn = ++polls;
  const data = await call("dashboard/data", AbortSignal.timeout(TIMEOUT_MS))
    .then((response) => response.json())
    .catch((error) => error);
  if (turn !== polls) return; // a later poll has taken over
  if (data instanceof ApiError && data.status === 401) {
    setProblem("");
    setLocked(true);
    document.title = "Caravan";
    askForKey();
    return;
  }
  if (!document.hidden) timer = setTimeout(poll, POLL_MS);
  if (data instanceof Error) {
    const cause = data instanceof ApiError ? data.message : "the server does not answer";
    setProblem(`No live data: ${cause}. Trying again.`);
    document.title = `${showNoData()} · Caravan`;
    setLocked(false);
  } else {
    latest = data;
    setProblem("");
    setLocked(false);
    show(data);
  }
}

onKey(poll);
byId("forget").addEventListener("click", () => {
  forgetChat();
  remember("model", null);
  setKey(null);
  poll();
});
choice.addEventListener("change", () => {
  remember("model", choice.value);
  showModel(latest);
});
document.addEventListener("visibilitychange", () => {
  if (!document.hidden && unlock.hidden) poll();
});
poll();
