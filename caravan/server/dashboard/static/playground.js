// A chat that shows where each reply was served, and who proposed each token.

import { call, eventsOf } from "./api.js";
import { byId, counted, duration, element, setText, whole } from "./dom.js";

const ORIGINS = new Set(["target", "draft", "lookup", "grammar"]);
const NEAR_END_PX = 40;
const POLICIES = {
  kv: "the one expected to finish soonest",
  "least-loaded": "the least loaded",
  "round-robin": "the next in turn",
};
const CAUSES = { lost: "was lost", moved: "asked it to move", resumed: "gave it back" };

const [turns, form, message] = ["turns", "chat", "message"].map(byId);
let model, policy;
let messages = [];
let streaming = null; // the AbortController of the reply under way

export function offerChat(chosen, routerPolicy) {
  [model, policy] = [chosen, routerPolicy];
  const chats = model.task === "generate";
  form.querySelector("fieldset").disabled = !chats && !streaming;
  setText(byId("chat-note"), chats ? "" : "This model does not chat.");
}

function grounds({ replica, cause, previous, position, candidates, cached_tokens, donor }) {
  const where =
    cause === "new"
      ? `Served by ${replica}`
      : `After ${counted(position, "token")} ${previous} ${CAUSES[cause]}. Continued by ${replica}`;
  const reason = candidates > 1 ? `of ${candidates} targets with room, ${POLICIES[policy]}` : "the only target with room";
  const held = cached_tokens ? ` The router knew it to hold ${counted(cached_tokens, "token")} of the prompt.` : "";
  return `${where}: ${reason}.${held}${donor ? ` It was told to fetch KV from ${donor}.` : ""}`;
}

function account({ explanation, usage }) {
  const drafts = usage.completion_tokens_details;
  const drafted = drafts.accepted_prediction_tokens + drafts.rejected_prediction_tokens;
  const tokens = [
    `${whole(usage.prompt_tokens_details.cached_tokens)} of ${counted(usage.prompt_tokens, "prompt token")} cached`,
    `${whole(usage.completion_tokens)} generated`,
    ...(drafted ? [`${whole(drafts.accepted_prediction_tokens)} of ${whole(drafted)} drafted kept`] : []),
  ];
  const times = ["queue", "prefill", "decode"].map((name) => `${name} ${duration(explanation[`${name}_ms`] ?? 0)}`);
  return [...explanation.placements.map(grounds), tokens.join(" · "), times.join(" · ")];
}

class Reply {
  constructor() {
    for (const part of ["reasoning", "text", "tokens", "why"]) this[part] = element("div", part);
    this.turn = element("div", "turn", this.reasoning, this.text, this.tokens, this.why);
  }

  add(event) {
    for (const { delta, origins } of event.choices) {
      if (delta.reasoning_content) this.reasoning.append(delta.reasoning_content);
      if (delta.content) this.text.append(delta.content);
      for (const { text, origin } of origins ?? []) {
        this.tokens.append(element("span", ORIGINS.has(origin) ? origin : "", text));
      }
    }
    if (event.explanation) this.why.replaceChildren(...account(event).map((line) => element("p", "", line)));
  }
}

function request(conversation) {
  return {
    model: model.name,
    messages: conversation,
    max_tokens: byId("max-tokens").valueAsNumber,
    temperature: byId("temperature").valueAsNumber,
    response_format: byId("json").checked ? { type: "json_object" } : null,
    stream: true,
    stream_options: { include_usage: true },
    explain: true,
  };
}

/** Keeps the end in view, unless the reader has scrolled away from it. */
function following(change) {
  const atEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < NEAR_END_PX;
  change();
  if (atEnd) turns.scrollTop = turns.scrollHeight;
}

function setStreaming(controller) {
  streaming = controller;
  turns.ariaBusy = Boolean(controller);
  message.required = !controller;
  byId("send").textContent = controller ? "Stop" : "Send";
}

async function send(content) {
  const [history, question, reply] = [messages, { role: "user", content }, new Reply()];
  turns.append(element("p", "turn user", content), reply.turn);
  turns.scrollTop = turns.scrollHeight;
  message.value = "";
  setStreaming(new AbortController());
  try {
    const response = await call("v1/chat/completions", streaming.signal, request([...history, question]));
    const replica = response.headers.get("x-caravan-replica");
    if (replica) reply.why.append(element("p", "", `Served by ${replica}`));
    for await (const event of eventsOf(response)) following(() => reply.add(event));
  } catch (error) {
    const stopped = error.name === "AbortError";
    following(() => reply.why.append(element("p", stopped ? "" : "failure", stopped ? "Stopped." : error.message)));
    if (!stopped) {
      message.value ||= content; // to be sent again
      return;
    }
  } finally {
    setStreaming(null);
  }
  history.push(question, { role: "assistant", content: reply.text.textContent });
}

export function clearChat() {
  streaming?.abort();
  messages = [];
  turns.replaceChildren();
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (streaming) streaming.abort();
  else send(message.value);
});
message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!streaming) form.requestSubmit();
});
byId("clear").addEventListener("click", clearChat);

const colour = () => byId("playground").classList.toggle("coloured", byId("colour").checked);
byId("colour").addEventListener("change", colour);
colour(); // a browser may have restored the box
