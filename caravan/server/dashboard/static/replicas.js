// Each node's targets, drafts and encoders, and what has happened to them.

import { byId, counted, duration, element, keyed, update, whole } from "./dom.js";
import { shownRole } from "./roles.js";
import { deviceWords, line, nodeName } from "./stages.js";

const MEMORIES = { window: "sliding window", state: "recurrent state" };

function cells(replica) {
  if (!replica.kv_total_cells) return element("div", "muted", "no KV cache");
  const parts = Object.entries({
    running: replica.kv_used_cells - replica.kv_shared_cells,
    shared: replica.kv_shared_cells,
    cached: replica.kv_cached_cells,
    free: replica.kv_total_cells - replica.kv_used_cells - replica.kv_cached_cells,
  });
  const bar = element("div", "bar");
  for (const [name, count] of parts.filter(([, count]) => count > 0)) {
    bar.appendChild(element("span", name)).style.flexGrow = count;
  }
  const words = parts.map(([name, count]) => `${whole(count)} ${name}`);
  if (replica.ram_cache_bytes) words.push(`${whole(replica.ram_cache_bytes / 2 ** 20)} MiB in RAM`);
  if (replica.disk_cache_bytes) words.push(`${whole(replica.disk_cache_bytes / 2 ** 20)} MiB on disk`);
  if (replica.handovers_sent) words.push(`${counted(replica.handovers_sent, "prompt")} handed over`);
  if (replica.handovers_received) words.push(`${counted(replica.handovers_received, "prompt")} taken over`);
  if (replica.handovers_failed) words.push(`${counted(replica.handovers_failed, "hand-over")} failed`);
  return element("div", "", bar, element("div", "muted", words.join(" · ")));
}

function files({ encoded_files, cached_files, encode_ms, ram_cache_bytes }) {
  const each = encoded_files ? `, ${duration(encode_ms / encoded_files)} each` : "";
  const words = [
    `${counted(encoded_files, "file")} encoded${each}`,
    `${whole(cached_files)} from its cache`,
    `${whole(ram_cache_bytes / 2 ** 20)} MiB cached`,
  ];
  return element("div", "muted", words.join(" · "));
}

function row(replica, severalModels) {
  const isLine = replica.stages.length > 0;
  const place = isLine ? [counted(replica.stages.length, "stage")] : deviceWords(replica);
  const offload = (isLine || replica.device !== "cpu") && replica.offload;
  const device = [replica.prefills_only && "prefill only", ...place, offload, MEMORIES[replica.memory], replica.mtp && "MTP head", replica.adapter].filter(Boolean).join(", ");
  const about = element("div", "muted", severalModels ? `${replica.model} · ${device}` : device);
  about.title = replica.kernels_reason;
  const waiting = replica.waiting ? `, ${replica.waiting} waiting` : "";
  const awaiting = replica.awaiting_media ? `, ${replica.awaiting_media} waiting for an encoder` : "";
  const load = {
    target: `${replica.running}/${replica.parallel} running${waiting}${awaiting}`,
    prefill: `${replica.running} reading${waiting}`,
    draft: `drafts for ${replica.running}`,
    encoder: `${replica.running} encoding${waiting}`,
  }[shownRole(replica)];
  const state = element("span", `state ${replica.state === "ready" ? "good" : "warn"}`, replica.state);
  return element(
    "li",
    "replica",
    element("div", "", element("strong", "", replica.id), about),
    element("div", "", state, element("div", "muted", load)),
    replica.role === "encoder" ? files(replica) : cells(replica),
    ...(isLine ? [line(replica)] : []),
  );
}

export function showReplicas({ models, status }) {
  const parts = status.failures.map(({ pool, cause, attempts }) =>
    keyed(pool, element("p", "failure", `${cause} (${counted(attempts, "attempt")})`)),
  );
  for (const { name, state, adapters } of status.models ?? []) {
    const withAdapters = adapters.length ? `, with the adapters ${adapters.join(", ")}` : "";
    if (state !== "ready" || withAdapters) parts.push(element("p", "muted", `${name}: ${state}${withAdapters}`));
  }
  for (const node of new Set(status.replicas.map((replica) => replica.node))) {
    const rows = status.replicas.filter((r) => r.node === node).map((r) => keyed(r.id, row(r, models.length > 1)));
    const heading = element("h3", "", nodeName(node));
    parts.push(keyed(node, heading), keyed(node, element("ul", "", ...rows)));
  }
  if (!status.replicas.length) parts.push(element("p", "muted", "No replica is running."));
  update(byId("replicas"), parts);
}

const EVENTS = {
  router: ["", () => "The router started, and the counters with it"],
  ready: ["good", (e) => `${e.replica} of ${e.model} is ready`],
  draining: ["warn", (e) => `${e.replica} of ${e.model} takes no more work`],
  stopped: ["", (e) => `${e.replica} of ${e.model} has stopped`],
  lost: ["bad", (e) => `${e.replica} of ${e.model} died or fell silent`],
  failed: ["bad", (e) => e.detail + (e.count > 1 ? ` (${e.count} times)` : "")],
  failover: ["warn", (e) => `${counted(e.count, "sequence")} of ${e.replica} went on elsewhere`],
  moved: ["", (e) => `${counted(e.count, "sequence")} moved off ${e.replica}`],
  warning: ["warn", (e) => e.detail],
  scaling: ["", (e) => `${e.model}: ${e.detail}`],
};
const CLOCK = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });

export function showEvents({ events }) {
  const rows = events.map((event) => {
    const [tone, describe] = EVENTS[event.kind] ?? ["", (e) => e.detail];
    const date = new Date(1000 * event.time_s);
    const time = element("time", "", CLOCK.format(date));
    time.dateTime = time.title = date.toISOString();
    const kind = element("span", `state ${tone}`, event.kind);
    return keyed(`${event.time_s} ${event.replica}`, element("li", "", time, kind, element("span", "", describe(event))));
  });
  update(byId("events"), rows.reverse());
}
