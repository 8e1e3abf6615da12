// Strings only ever become text nodes. The page's policy forbids every way of parsing HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

/** Names a node among its siblings, so that `update` knows it again when others come and go. */
export function keyed(key, node) {
  node.dataset.key = key;
  return node;
}

export const setText = (node, text) => update(node, text ? [new Text(text)] : []);

/** Like `replaceChildren`, but it touches only what differs, so that a selection stays. */
export function update(parent, children) {
  const known = byKey([...parent.childNodes]);
  const nodes = [...byKey(children)].map(([key, child]) => (known.has(key) ? patch(known.get(key), child) : child));
  for (const node of [...parent.childNodes]) if (!nodes.includes(node)) node.remove();
  for (const [index, node] of nodes.entries()) {
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index] ?? null);
  }
}

/** Nodes of one kind and key are told apart by their order. */
function byKey(nodes) {
  const found = new Map();
  for (const node of nodes) {
    let key = `${node.nodeName} ${node.dataset?.key} `;
    while (found.has(key)) key += "+";
    found.set(key, node);
  }
  return found;
}

function patch(node, model) {
  if (node.isEqualNode(model)) return node;
  if (node instanceof Text) return patchWords(node, model.data);
  for (const name of node.getAttributeNames()) if (!model.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of model.attributes) {
    if (name === "style") node.style.cssText = value; // the page's policy forbids setting the attribute
    else node.setAttribute(name, value);
  }
  update(node, [...model.childNodes]);
  return node;
}

function patchWords(node, text) {
  const [old, words] = [node.data, text].map((line) => line.split(/( )/));
  let offset = 0;
  for (const [index, word] of words.entries()) {
    if (word !== old[index]) node.replaceData(offset, old[index]?.length ?? 0, word);
    offset += word.length;
  }
  node.deleteData(offset, node.length - offset);
  return node;
}

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

export const whole = (number) => WHOLE.format(number);
export const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
export const percent = (share) => (share > 0 && share < 0.01 ? "<1%" : `${whole(100 * share)}%`);
export const sum = (items, field) => items.reduce((total, item) => total + item[field], 0);

export function duration(ms) {
  if (ms >= 1000) return `${(ms / 1000).toFixed(1)} s`;
  return `${ms < 10 ? ms.toFixed(1) : whole(ms)} ms`;
}
