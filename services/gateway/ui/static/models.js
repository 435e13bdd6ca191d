// The choice among a deployment's models. With just one there is no choice, and requests name none.

import { byId } from "./dom.js";
import { load, store } from "./storage.js";

const select = byId("base");
let chosen = load("base") ?? "";

export const chosenModel = () => chosen;

/** A chosen model that has been unloaded stays chosen, so that another never answers in its place unannounced. */
export function listModels({ name, models }) {
  if (models) chosen ||= name;
  else if (chosen === name) chosen = "";
  byId("served").hidden = !chosen;
  const names = [...new Set([...(models ?? [{ name }]).map((model) => model.name), chosen])].filter(Boolean);
  if (names.length === select.length && names.every((one, place) => select[place].value === one)) return;
  select.replaceChildren(...names.map((one) => new Option(one, one, false, one === chosen)));
}

select.addEventListener("input", (event) => {
  event.stopPropagation(); // it is not one of the form's settings
  chosen = select.value;
  store("base", chosen);
  // An adapter belongs to its model.
  const adapter = byId("settings").elements.model;
  adapter.value = "";
  adapter.dispatchEvent(new Event("input", { bubbles: true }));
});
