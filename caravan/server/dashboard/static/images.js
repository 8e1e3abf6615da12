// An image of the chat is its `name` and a data `url`. It has no URL once the server has `refused`
// it, or after a reload if the browser had no room for it.

import { element, whole } from "./dom.js";

// A file's own type is only a guess from its name.
const SIGNATURES = { jpeg: /^\xff\xd8\xff/, png: /^\x89PNG/, webp: /^RIFF....WEBP/s, gif: /^GIF8[79]a/ };
const SIGNATURE_BYTES = 12;

/** Throws an error that is worded for the user. */
export async function readImage(file, maxBytes) {
  const unreadable = () => Promise.reject(new Error(`${file.name} cannot be read.`));
  const start = String.fromCharCode(...new Uint8Array(await file.slice(0, SIGNATURE_BYTES).arrayBuffer().catch(unreadable)));
  const format = Object.keys(SIGNATURES).find((name) => SIGNATURES[name].test(start));
  if (!format) throw new Error(`${file.name} is not a JPEG, PNG, WebP or GIF image.`);
  if (file.size > maxBytes) throw new Error(`${file.name} is over the limit of ${whole(maxBytes / 2 ** 20)} MiB.`);
  return { name: file.name, url: await dataUrl(new Blob([file], { type: `image/${format}` })).catch(unreadable) };
}

function dataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(blob);
  });
}

export function thumbnail({ name, url, refused }) {
  if (url) return Object.assign(element("img", "thumbnail"), { src: url, alt: name, title: name });
  if (refused) return element("span", "thumbnail absent refused", `${name} was refused`);
  return element("span", "thumbnail absent", `${name} was too large to keep, and is no longer sent`);
}
