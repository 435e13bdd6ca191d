// The settings form. Its controls are named as the request's fields are.

import { byId, element } from "./dom.js";
import { chosenModel } from "./models.js";
import { load, store } from "./storage.js";

const form = byId("settings");
const fields = form.elements;
const DECODINGS = { sample: { use_beam_search: false }, greedy: { use_beam_search: false, temperature: 0 }, beams: {} };
const reason = element("p", { id: "reason", className: "error", role: "alert" });
// Only what the user has set is kept, so that the rest still follows the model.
const edited = JSON.parse(load("settings") ?? "{}");
let blamed = null;

/** Settings of another kind of decoding are disabled as well as hidden, so they are neither checked nor sent. */
function showDecoding() {
  for (const name of ["sample", "beams"]) fields[name].hidden = fields[name].disabled = fields.decoding.value !== name;
}

export function suitModel(model) {
  const { max_tokens } = fields;
  if (!("max_tokens" in edited)) max_tokens.value = Math.min(max_tokens.defaultValue, Math.floor(model.max_length / 2));
  if (model.has_encoder && !("decoding" in edited)) fields.decoding.value = "greedy";
  showDecoding();
}

/** A chosen adapter that has been unloaded stays chosen, so that the base never answers in its place unannounced. */
export function listAdapters(adapters) {
  const select = fields.model;
  const chosen = select.value;
  const names = [...new Set(["", ...adapters, chosen])];
  if (names.length === select.length && names.every((name, place) => select[place].value === name)) return;
  select.replaceChildren(...names.map((name) => new Option(name || "None", name, false, name === chosen)));
}

/** The system prompt and the request's options, or null once a bad value has been pointed out. */
export function readSettings() {
  const invalid = form.querySelector("input:invalid");
  if (invalid) {
    blame(invalid.name, `${labelOf(invalid.name)}: ${invalid.validationMessage}`);
    return null;
  }
  const { system, decoding, stop, model, ...numbers } = Object.fromEntries(new FormData(form));
  const options = { ...DECODINGS[decoding], model: [chosenModel(), model].filter(Boolean).join(":") || null };
  for (const [name, value] of Object.entries(numbers)) if (value !== "") options[name] = Number(value);
  options.n ??= options.num_beams ?? 1;
  options.stop = stop
    .split(/\r?\n/)
    .filter(Boolean)
    .map((line) => line.replaceAll("\\n", "\n"));
  return { system, options };
}

/** The caption of a request's field, if it has a control. */
export function labelOf(field) {
  return fields.namedItem(field)?.labels?.[0].firstChild.data.trim();
}

/** Shows `text` beside the field's control, and beside no other. Returns whether that control is on the form now. */
export function blame(field, text) {
  reason.remove();
  for (const name of ["aria-invalid", "aria-describedby"]) blamed?.removeAttribute(name);
  blamed = null;
  const control = field && fields.namedItem(field);
  if (!control || control.closest("[hidden]")) return false;
  blamed = control;
  control.ariaInvalid = "true";
  control.setAttribute("aria-describedby", reason.id);
  reason.textContent = text;
  control.labels[0].after(reason);
  byId("drawer").open = true;
  for (const node of [reason, control.labels[0]]) node.scrollIntoView({ block: "nearest" });
  return true;
}

function restore() {
  if (edited.model) fields.model.add(new Option(edited.model, edited.model));
  for (const [name, value] of Object.entries(edited)) if (fields[name]) fields[name].value = value;
}

form.addEventListener("input", ({ target }) => {
  edited[target.name] = target.value;
  store("settings", JSON.stringify(edited));
  showDecoding();
  if (target === blamed || blamed?.closest("[hidden]")) blame(null);
});
byId("drawer").open = matchMedia("(min-width: 760px)").matches;
restore();
showDecoding();
