// A target that is a line of stages: where each runs, and its share of a decode's time.

import { counted, element, percent, sum, whole } from "./dom.js";

const NODE_ID_CHARACTERS = 8;

export const nodeName = (node) => `Node ${node.slice(0, NODE_ID_CHARACTERS)}`;

export function deviceWords({ device, threads, kernels }) {
  return device === "cpu" ? ["cpu", counted(threads, "thread"), kernels && `${kernels} kernels`] : [device];
}

export function line({ stages, links_ms }) {
  const total_ms = sum(stages, "busy_ms") + links_ms;
  const share = (ms) => (total_ms ? `${percent(ms / total_ms)} of the time` : "");
  const item = (name, ...words) =>
    element("li", "", element("strong", "", name), ...words.map((text) => element("span", "", text)));
  const items = stages.map((stage, index) =>
    item(
      `Stage ${index + 1}`,
      [nodeName(stage.node), ...deviceWords(stage)].filter(Boolean).join(", "),
      `layers ${stage.first_layer}–${stage.end_layer - 1}, ${whole(stage.weight_bytes / 2 ** 20)} MiB`,
      share(stage.busy_ms),
    ),
  );
  return element("ul", "stages muted", ...items, ...(total_ms ? [item("Links", share(links_ms))] : []));
}
