// The three questions at the top: is it healthy, where is the KV, does speculation pay?

import { byId, counted, percent, setText, sum, whole } from "./dom.js";
import { nounOf, shownRole } from "./roles.js";

const RECENT_POINTS = 30; // a minute
const NOISE = 0.05; // of the estimated speed-up
const LIST = new Intl.ListFormat("en-GB");

function answer(id, tone, verdict, detail) {
  const card = byId(id);
  card.className = `card answer ${tone}`;
  setText(card.querySelector(".verdict"), verdict);
  setText(card.querySelector(".muted"), detail);
}

function shortfall({ name, health }) {
  const short = Object.entries(health.pools).filter(([, pool]) => pool.ready < pool.wanted);
  const parts = short.map(([role, pool]) => `${pool.ready} of ${counted(pool.wanted, nounOf(role))} ready`);
  return `${name}: ${parts.join(", ") || "a replica cannot start"}`;
}

/** Returns the verdict. */
export function showHealth({ models, status }) {
  const inState = (state) => models.filter((model) => model.health.state === state);
  const short = [...inState("down"), ...inState("degraded")];
  // A model that has lost no replica, and has failed to start none, is only on its way up.
  const ailing = short.filter(({ name, depleted }) => depleted || status.failures.some(({ model }) => model === name));
  if (short.length) {
    const tone = ailing.some(({ health }) => health.state === "down") ? "bad" : ailing.length ? "warn" : "";
    const verdict = !ailing.length ? "Starting" : inState("down").length === models.length ? "Down" : "Degraded";
    answer("health", tone, verdict, short.map(shortfall).join("; "));
    return verdict;
  }
  if (!models.length) {
    answer("health", "", "Empty", "No model is loaded. `caravan load MODEL` adds one.");
    return "Empty";
  }
  if (inState("asleep").length === models.length) {
    answer("health", "", "Asleep", "Scaled to zero. A request starts a replica.");
    return "Asleep";
  }
  const targets = status.replicas.filter((replica) => shownRole(replica) === "target");
  const nodes = new Set(status.replicas.flatMap((replica) => [replica, ...replica.stages]).map(({ node }) => node)).size;
  const waiting = Object.values(status.queued).reduce((a, b) => a + b, sum(targets, "waiting"));
  const numbers = ["target", "prefill", "draft", "encoder"].map((role) => [status.replicas.filter((r) => shownRole(r) === role).length, role]);
  const staff = LIST.format(numbers.filter(([number]) => number).map(([number, role]) => counted(number, nounOf(role))));
  const load = `${whole(sum(targets, "running"))} running, ${whole(waiting)} waiting`;
  answer("health", "good", "Healthy", `${staff} on ${counted(nodes, "node")} · ${load}`);
  return "Healthy";
}

export function showNoData() {
  answer("health", "bad", "No data", "The other figures are from the last answer.");
  return "No data";
}

export function showCache(model, status) {
  const targets = status.replicas.filter((r) => r.model === model.name && shownRole(r) === "target");
  const total = sum(targets, "kv_total_cells");
  if (!total) {
    answer("cache", "", "None", targets.length ? "This model keeps no cache." : "No target is running.");
    return;
  }
  const used = sum(targets, "kv_used_cells") / total;
  const cached = sum(targets, "kv_cached_cells") / total;
  const prompts = sum(targets, "prompt_tokens");
  const hits = prompts ? ` · ${percent(sum(targets, "cached_tokens") / prompts)} of prompt tokens reused` : "";
  const verdict = `${percent(used)} in use, ${percent(cached)} cached`;
  answer("cache", used > 0.9 ? "warn" : "", verdict, counted(total, "cell") + hits);
}

export function showSpeculation({ history }) {
  const busy = history.filter((point) => point.tokens_per_s > 0).slice(-RECENT_POINTS);
  const mean = (field) => {
    const known = busy.filter((point) => point[field] !== null);
    const weighed = known.reduce((total, point) => total + point[field] * point.tokens_per_s, 0);
    return known.length ? weighed / sum(known, "tokens_per_s") : null;
  };
  const [speedup, acceptance] = [mean("speedup"), mean("acceptance")];
  if (!busy.length) {
    answer("speculation", "", "No recent tokens", "Nothing was generated in the last minutes.");
  } else if (acceptance === null) {
    answer("speculation", "", "Not drafting", "It is off, or no draft would pay.");
  } else if (speedup === null) {
    answer("speculation", "", `${percent(acceptance)} accepted`, "Prompts leave no step to time.");
  } else {
    const [tone, word] =
      speedup > 1 + NOISE ? ["good", "Pays"] : speedup < 1 - NOISE ? ["warn", "Costs"] : ["", "Breaks even"];
    const detail = `Estimate for the last busy minute · ${percent(acceptance)} accepted`;
    answer("speculation", tone, `${word}: ${speedup.toFixed(2)}×`, detail);
  }
}
