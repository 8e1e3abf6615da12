// The images that go with the next message: pasted, dropped or picked.

import { byId, element, setText } from "./dom.js";
import { readImage, thumbnail } from "./images.js";

const TAKES_NONE = "This model takes no images.";

const [playground, list, note, message, attach] = ["playground", "tray", "image-note", "message", "attach"].map(byId);
const picker = Object.assign(element("input"), { type: "file", multiple: true, accept: "image/jpeg,image/png,image/webp,image/gif" });
let model = null; // whether it `sees`, and the server's `maxBytes` and `maxFiles`
let problems = []; // with the files that were last offered
let reading = Promise.resolve(); // one file after another, so that they keep their order

export let images = [];

export function offer(chosen) {
  if (model && chosen.sees !== model.sees) problems = [];
  model = chosen;
  attach.hidden = !model.sees;
  showNote();
}

/** One that a reload has lost is named, and left out. */
export function fill(offered) {
  problems = offered.filter(({ url }) => !url).map(({ name }) => `${name} was too large to keep. Add it again.`);
  images = offered.filter(({ url }) => url);
  list.replaceChildren(...images.map(item));
  showNote();
}

export function take() {
  const taken = images;
  fill([]);
  return taken;
}

/** Waits for the files that are being read. */
export async function sendable() {
  await reading;
  return model.sees || !images.length;
}

function showNote() {
  const isStuck = model && !model.sees && images.length;
  setText(note, isStuck ? `${TAKES_NONE} Remove them, or choose another model.` : problems.join("\n"));
  message.required = !images.length;
}

function item(image) {
  const remove = Object.assign(element("button", "", "×"), { type: "button", ariaLabel: `Remove ${image.name}` });
  const node = element("li", "", thumbnail(image), remove);
  remove.addEventListener("click", () => {
    images = images.filter((other) => other !== image);
    problems = [];
    (node.nextSibling?.querySelector("button") ?? message).focus();
    node.remove();
    showNote();
  });
  return node;
}

function add(files) {
  message.required = false; // Enter may come before they are read
  reading = reading.then(async () => {
    problems = model.sees ? [] : [TAKES_NONE];
    for (const file of model.sees ? files : []) {
      if (images.length >= model.maxFiles) {
        problems.push(`A request takes at most ${model.maxFiles} images.`);
        break;
      }
      try {
        const image = await readImage(file, model.maxBytes);
        images.push(image);
        list.appendChild(item(image)).scrollIntoView({ block: "nearest", inline: "nearest" });
      } catch (error) {
        problems.push(error.message);
      }
    }
    showNote();
    message.focus();
  });
}

// The whole page takes a file, since a browser would leave the page to show one that missed.
const bringsFiles = ({ types }) => model && playground.offsetParent && types.includes("Files");

document.addEventListener("paste", (event) => {
  const { types, files } = event.clipboardData;
  // Spreadsheets and word processors add a picture of the text that was copied.
  if (!bringsFiles(event.clipboardData) || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  add([...files]);
});
document.addEventListener("dragover", (event) => {
  if (!bringsFiles(event.dataTransfer)) return;
  event.preventDefault();
  playground.classList.toggle("dropping", model.sees);
});
document.addEventListener("dragleave", () => playground.classList.remove("dropping"));
document.addEventListener("drop", (event) => {
  playground.classList.remove("dropping");
  if (!bringsFiles(event.dataTransfer)) return;
  event.preventDefault();
  add([...event.dataTransfer.files]);
});
attach.addEventListener("click", () => picker.click());
picker.addEventListener("change", () => {
  add([...picker.files]);
  picker.value = ""; // or the same file could not be picked again
});
