// What a tab keeps until it closes. If storage is blocked or full, it lasts until a reload.

export function remember(name, text) {
  try {
    sessionStorage.removeItem(`caravan-${name}`); // or the old text would outlast one that does not fit
    if (text) sessionStorage.setItem(`caravan-${name}`, text);
  } catch {
    // The page works on without it.
  }
}

/** Keeps those that fit, the last first. `recall` has each as NAME-INDEX. */
export function rememberEach(name, texts) {
  for (const [index, text] of [...texts.entries()].reverse()) remember(`${name}-${index}`, text);
}

export function forgetEach(name) {
  try {
    for (const key of Object.keys(sessionStorage)) if (key.startsWith(`caravan-${name}-`)) sessionStorage.removeItem(key);
  } catch {
    // Then nothing was kept.
  }
}

export function recall(name) {
  try {
    return sessionStorage.getItem(`caravan-${name}`);
  } catch {
    return null;
  }
}
