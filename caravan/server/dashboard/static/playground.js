// The chat with the chosen model. A tab keeps it, and its settings, across a reload.

import { call, eventsOf } from "./api.js";
import { byId, setText } from "./dom.js";
import { forgetEach, recall, remember, rememberEach } from "./storage.js";
import * as tray from "./tray.js";
import { Turn } from "./turn.js";

const NEAR_END_PX = 40;
const PART = /^messages\W(\d+)\W+content\W(\d+)/; // as an error names it
const STORED_CHAT = "chat-v1";
const STORED_IMAGES = "chat-v1-image";

const [log, form, message] = ["turns", "chat", "message"].map(byId);
const inputs = [...byId("playground").querySelectorAll("input, textarea")];
const valueProperty = (input) => (input.type === "checkbox" ? "checked" : "value");
const everListed = new Set(); // the ids of replicas
let model, policy;
let turns = [];
let logHeight = 0; // before a notice or the window changed it, and zero while the log is hidden
let streaming = null; // the AbortController of the last turn, while its reply is under way

export function offerChat(chosen, { policy: routerPolicy, status, max_file_bytes, max_files }) {
  [model, policy] = [chosen, routerPolicy];
  const chats = model.task === "generate";
  form.querySelector("fieldset").disabled = !chats && !streaming;
  tray.offer({ sees: sees(), maxBytes: max_file_bytes, maxFiles: max_files });
  explainModel();
  watchReplicas(status.replicas);
}

const sees = () => model.task === "generate" && model.modalities.includes("image");

function explainModel() {
  const leavesOut = !sees() && turns.some((turn) => turn.answered && turn.record.images.length);
  const note = leavesOut ? "This model takes no images, so the earlier ones are left out." : "";
  setText(byId("chat-note"), model.task === "generate" ? note : "This model does not chat.");
}

/** A stream names its new target only with the next token, which may be long in coming. */
function watchReplicas(replicas) {
  const listed = replicas.map(({ id }) => id);
  for (const id of listed) everListed.add(id);
  if (!streaming) return;
  const turn = turns.at(-1);
  const { replica } = turn.record;
  // A poll can be older than a new replica, so one that was never listed has not gone.
  following(() => turn.change({ gone: everListed.has(replica) && !listed.includes(replica) }));
}

function request(history, turn) {
  const exchange = (earlier) => [earlier.asked(sees()), { role: "assistant", content: earlier.record.text }];
  return {
    model: model.name,
    messages: [...history.flatMap(exchange), turn.asked(sees())],
    max_tokens: turn.record.maxTokens,
    temperature: byId("temperature").valueAsNumber,
    response_format: byId("json").checked ? { type: "json_object" } : null,
    stream: true,
    stream_options: { include_usage: true },
    explain: true,
  };
}

/** Keeps the end in view, unless the reader has scrolled away from it. */
function following(change = () => {}) {
  const atEnd = log.scrollHeight - log.scrollTop - Math.max(logHeight, log.clientHeight) < NEAR_END_PX;
  change();
  if (atEnd || !logHeight) log.scrollTop = log.scrollHeight;
  logHeight = log.clientHeight;
}

/** Send and Stop each keep their place, so the second click of a double click does nothing. */
function setStreaming(controller) {
  streaming = controller;
  log.ariaBusy = byId("send").disabled = Boolean(controller);
  byId("stop").disabled = !controller;
}

function show(turn) {
  turns.push(turn);
  log.append(...turn.nodes);
  log.scrollTop = log.scrollHeight;
}

async function send(question) {
  const turn = new Turn({ question, images: tray.take(), policy, maxTokens: byId("max-tokens").valueAsNumber });
  const history = turns.filter((earlier) => earlier.answered);
  const body = request(history, turn);
  show(turn);
  message.value = "";
  setStreaming(new AbortController());
  try {
    const response = await call("v1/chat/completions", streaming.signal, body);
    following(() => turn.change({ replica: response.headers.get("x-caravan-replica") }));
    for await (const event of eventsOf(response)) following(() => turn.add(event));
  } catch (error) {
    const [, messageIndex, partIndex] = error.field?.match(PART) ?? [];
    [...history, turn][messageIndex / 2]?.refuse(partIndex); // every other message is the user's
    // Each browser has its own words for a broken connection, always in a TypeError.
    const note = error instanceof TypeError ? "The connection to the server was lost." : error.message;
    following(() => turn.change(error.name === "AbortError" ? { finish: "stopped", note: "Stopped." } : { finish: "failed", note }));
  }
  setStreaming(null);
  offerAgain(turn);
  save();
}

/** A question that did not join the conversation goes back into the box, without a refused image. */
function offerAgain(turn) {
  if (!turns.includes(turn) || turn.answered) return;
  const isTyping = Boolean(message.value);
  message.value ||= turn.record.question;
  if (!isTyping && !tray.images.length) tray.fill(turn.record.images.filter(({ url }) => url));
}

const imagesOf = ({ records, unsent }) => [...records.flatMap(({ images = [] }) => images), ...unsent];

/** The text goes first and each image apart, so that one that does not fit costs only itself. */
function save() {
  const fields = Object.fromEntries(inputs.map((input) => [input.id, input[valueProperty(input)]]));
  const chat = { fields, records: turns.map((turn) => turn.record), unsent: tray.images };
  const text = JSON.stringify(chat, (key, value) => (key === "url" ? undefined : value));
  forgetEach(STORED_IMAGES);
  remember(STORED_CHAT, turns.length || message.value || tray.images.length ? text : null);
  rememberEach(STORED_IMAGES, imagesOf(chat).map(({ url }) => url));
}

function restore() {
  const { fields = {}, records = [], unsent = [] } = JSON.parse(recall(STORED_CHAT) ?? "{}");
  for (const [index, image] of imagesOf({ records, unsent }).entries()) image.url = recall(`${STORED_IMAGES}-${index}`);
  tray.fill(unsent);
  for (const input of inputs.filter(({ id }) => id in fields)) input[valueProperty(input)] = fields[input.id];
  for (const record of records) {
    show(new Turn(record.finish ? record : { ...record, finish: "stopped", note: "Stopped." }));
    if (!record.finish) offerAgain(turns.at(-1));
  }
}

function clearChat() {
  streaming?.abort();
  turns = [];
  log.replaceChildren();
  if (model) explainModel();
  save();
}

/** Leaves none of the user's text or images behind. */
export function forgetChat() {
  message.value = "";
  tray.take();
  clearChat();
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (!(await tray.sendable()) || streaming) return;
  if (message.value.trim() || tray.images.length) send(message.value.trim() && message.value);
});
message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!streaming) form.requestSubmit();
});
byId("stop").addEventListener("click", () => streaming?.abort());
byId("clear").addEventListener("click", clearChat);
// A browser breaks the stream as it leaves, which would otherwise read as a lost connection.
addEventListener("beforeunload", () => streaming?.abort());
addEventListener("pagehide", save);
new ResizeObserver(() => following()).observe(log);

const colour = () => byId("playground").classList.toggle("coloured", byId("colour").checked);
byId("colour").addEventListener("change", colour);
restore();
colour();
