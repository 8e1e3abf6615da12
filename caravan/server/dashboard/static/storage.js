// What a tab keeps until it closes. If storage is blocked or full, it lasts until a reload.

export function remember(name, text) {
  try {
    sessionStorage.removeItem(`caravan-${name}`); // or the old text would outlast one that does not fit
    if (text) sessionStorage.setItem(`caravan-${name}`, text);
  } catch {
    // The page works on without it.
  }
}

export function recall(name) {
  try {
    return sessionStorage.getItem(`caravan-${name}`);
  } catch {
    return null;
  }
}
