// The settings form. Its controls are named as the request's fields are.

import { byId } from "./dom.js";

const form = byId("settings");
const fields = form.elements;
const DECODINGS = { sample: { use_beam_search: false }, greedy: { use_beam_search: false, temperature: 0 }, beams: {} };

/** Settings of another kind of decoding are disabled as well as hidden, so they are neither checked nor sent. */
function showDecoding() {
  for (const name of ["sample", "beams"]) fields[name].hidden = fields[name].disabled = fields.decoding.value !== name;
}

export function suitModel(model) {
  const { max_tokens } = fields;
  const untouched = max_tokens.value === max_tokens.defaultValue;
  if (untouched) max_tokens.value = Math.min(max_tokens.value, Math.floor(model.max_length / 2));
  if (model.has_encoder) fields.decoding.value = "greedy";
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

/** The system prompt and the request's options, or null once the browser has pointed out a bad value. */
export function readSettings() {
  if (!form.checkValidity()) byId("drawer").open = true;
  if (!form.reportValidity()) return null;
  const { system, decoding, stop, model, ...numbers } = Object.fromEntries(new FormData(form));
  const options = { ...DECODINGS[decoding], model: model || null };
  for (const [name, value] of Object.entries(numbers)) if (value !== "") options[name] = Number(value);
  options.n ??= options.num_beams ?? 1;
  options.stop = stop
    .split(/\r?\n/)
    .filter(Boolean)
    .map((line) => line.replaceAll("\\n", "\n"));
  return { system, options };
}

/** Marks the control that the server has named in a refusal, and no other. */
export function blame(field) {
  for (const control of fields) {
    control.ariaInvalid = control.name === field ? "true" : null;
    if (control.name === field) byId("drawer").open = true;
  }
}

form.addEventListener("change", showDecoding);
form.addEventListener("input", (event) => (event.target.ariaInvalid = null));
byId("drawer").open = matchMedia("(min-width: 760px)").matches;
showDecoding();
