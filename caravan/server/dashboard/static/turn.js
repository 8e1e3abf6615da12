// One question and its reply, with where it was served and who proposed each token.

import { counted, duration, element, update, whole } from "./dom.js";
import { thumbnail } from "./images.js";

const ORIGINS = new Set(["target", "draft", "lookup", "grammar"]);
const POLICIES = {
  kv: "the one expected to finish soonest",
  "least-loaded": "the least loaded",
  "round-robin": "the next in turn",
};
const CAUSES = { lost: "was lost", moved: "asked it to move", resumed: "gave it back" };
const LEFT_OUT = "[An image was left out here.]";

function grounds({ replica, cause, previous, position, candidates, cached_tokens, donor, prefiller }, policy) {
  const where =
    cause === "new"
      ? `Served by ${replica}`
      : `After ${counted(position, "token")} ${previous} ${CAUSES[cause]}. Continued by ${replica}`;
  const reason = candidates > 1 ? `of ${candidates} targets with room, ${POLICIES[policy]}` : "the only target with room";
  const held = cached_tokens ? ` The router knew it to hold ${counted(cached_tokens, "token")} of the prompt.` : "";
  const read = prefiller ? ` It was told to have ${prefiller} read the prompt.` : "";
  return `${where}: ${reason}.${held}${read}${donor ? ` It was told to fetch KV from ${donor}.` : ""}`;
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
  return [tokens.join(" · "), times.join(" · ")];
}

const tokenSpan = ({ text, origin }) => element("span", ORIGINS.has(origin) ? origin : "", text);

export class Turn {
  /** The record is plain data, and all that is needed to show the turn again after a reload. */
  constructor(record) {
    this.record = {
      ...{ images: [], reasoning: "", text: "", tokens: [], placements: [], account: [] },
      replica: null, // the one that serves it now
      gone: false, // that replica has left the cluster, and no other has taken over yet
      finish: null, // the server's finish reason, "stopped" or "failed"
      note: "", // why it ended early
      ...record,
    };
    const { reasoning, text, tokens } = this.record;
    this.reasoning = element("div", "reasoning", reasoning);
    this.text = element("div", "text", text);
    this.tokens = element("div", "tokens");
    for (const token of tokens) this.tokens.append(tokenSpan(token));
    this.why = element("div", "why");
    this.question = element("div", "turn user");
    this.showQuestion();
    this.nodes = [this.question, element("div", "turn", this.reasoning, this.text, this.tokens, this.why)];
    this.change({});
  }

  showQuestion() {
    const { question, images } = this.record;
    const parts = [images.length && element("div", "images", ...images.map(thumbnail)), question && element("p", "", question)];
    this.question.replaceChildren(...parts.filter(Boolean));
  }

  /** Whether it is part of the conversation that the model sees. A failed or empty reply is not. */
  get answered() {
    return Boolean(this.record.text) && this.record.finish !== "failed";
  }

  /** The user's message. Its images come first, each as one part. */
  asked(modelSees) {
    const { question, images } = this.record;
    const textPart = (text) => ({ type: "text", text });
    const parts = images.map(({ url }) => (url && modelSees ? { type: "image_url", image_url: { url } } : textPart(LEFT_OUT)));
    if (question) parts.push(textPart(question));
    return { role: "user", content: images.length ? parts : question };
  }

  /** The image is never sent again. */
  refuse(index) {
    const image = this.record.images[index];
    if (!image?.url) return;
    this.record.images[index] = { name: image.name, refused: true };
    this.showQuestion();
  }

  add(event) {
    const record = this.record;
    for (const { delta, origins = [], placements, finish_reason } of event.choices) {
      for (const [part, piece] of [["reasoning", delta.reasoning_content], ["text", delta.content]]) {
        if (!piece) continue;
        record[part] += piece;
        this[part].append(piece);
      }
      record.tokens.push(...origins);
      this.tokens.append(...origins.map(tokenSpan));
      if (placements) {
        this.change({ placements: [...record.placements, ...placements], replica: placements.at(-1).replica, gone: false });
      }
      if (finish_reason) this.change({ finish: finish_reason, gone: false });
    }
    if (event.explanation) {
      const limit = event.usage.completion_tokens < record.maxTokens ? "the end of the context or the server's limit" : "the limit";
      const note = record.finish === "length" ? `Cut off at ${limit}, after ${counted(event.usage.completion_tokens, "token")}.` : "";
      this.change({ placements: event.explanation.placements, account: account(event), note });
    }
  }

  change(fields) {
    const { placements, policy, replica, gone, finish, note, account } = Object.assign(this.record, fields);
    const route = placements.length ? placements.map((p) => grounds(p, policy)) : [replica && `Served by ${replica}`];
    const lines = [
      ...route.map((line) => ["", line]),
      ["warning", gone && `${replica} has gone.${finish ? "" : " Waiting for another target."}`],
      ...account.map((line) => ["", line]),
      [{ failed: "failure", length: "warning" }[finish], note],
    ];
    update(this.why, lines.filter(([, line]) => line).map(([tone, line]) => element("p", tone, line)));
  }
}
