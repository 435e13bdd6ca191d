// The images that wait to be sent with the next message. They are attached, pasted or dropped.

import { byId, element } from "./dom.js";
import { clearError, showError } from "./errors.js";

const [list, button, picker, composer] = ["attachments", "attach", "picker", "composer"].map(byId);
// Files, in the order in which they were added.
let files = [];
// Why images cannot be sent now, if they cannot.
let refusal = "";

export const attached = () => files;

/** The server is sent the file itself, so a format that this browser cannot show still works. */
export function thumbnail(file) {
  const src = URL.createObjectURL(file);
  const release = () => URL.revokeObjectURL(src);
  return element("img", { className: "thumbnail", src, alt: file.name, onload: release, onerror: release });
}

export function setAttached(given) {
  files = given;
  const items = files.map((file, place) => {
    const remove = element("button", { type: "button", ariaLabel: `Remove ${file.name}` }, "×");
    remove.addEventListener("click", () => edit(files.toSpliced(place, 1)));
    return element("li", {}, thumbnail(file), remove);
  });
  list.replaceChildren(...items);
  list.hidden = !files.length;
}

/** Images that are attached already stay, so that the server says why it will not take them. */
export function allowImages(isChat, takesImages) {
  refusal = takesImages ? (isChat ? "" : "Only a chat takes images.") : "This model takes no images.";
  button.hidden = Boolean(refusal);
  list.hidden = !isChat || !files.length;
}

/** A message's content, in the form of OpenAI's API. Models do best with the images first. */
export async function contentOf(text, images) {
  if (!images.length) return text;
  const urls = await Promise.all(images.map(dataUrl));
  const parts = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  return text ? [...parts, { type: "text", text }] : parts;
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read. Remove it, and attach it again.`));
    reader.readAsDataURL(file);
  });
}

function edit(given) {
  clearError();
  setAttached(given);
  byId("prompt").focus();
}

function add(given) {
  if (refusal) showError(new Error(refusal), false);
  else edit([...files, ...given]);
}

button.addEventListener("click", () => picker.click());
picker.addEventListener("change", () => {
  add([...picker.files]);
  picker.value = ""; // so that the same file can be chosen again
});
composer.addEventListener("paste", (event) => {
  const { files: pasted, types } = event.clipboardData;
  // Word and Excel put a picture of the copied text beside it. A file manager puts the file's name, and no HTML.
  if (!pasted.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  add([...pasted]);
});
// Without these, the browser would leave the page for a dropped file, and the chat would be lost.
addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  add([...event.dataTransfer.files]);
});
