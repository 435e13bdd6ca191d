// Asks for the key if the server wants one, then follows the deployment while the tab is in view.

import { hasKey, readState, setKey } from "./api.js";
import { byId, setText } from "./dom.js";
import { noteHealth } from "./errors.js";
import { showLive } from "./live.js";
import { chosenModel, listModels } from "./models.js";
import { useModel } from "./playground.js";
import { listAdapters } from "./settings.js";

const POLL_MS = 1000;

const next = (target, type) => new Promise((resolve) => target.addEventListener(type, resolve, { once: true }));

function showHealth(health) {
  setText(byId("health"), health);
  byId("health").className = `state ${health}`;
  noteHealth(health);
}

function healthOf({ name, draining, replicas, actors, models }) {
  const own = models?.find((model) => model.name === name)?.state;
  if (draining) return "draining";
  if (own && own !== "ready") return own;
  if (replicas) return "ready";
  const absent = actors.filter((actor) => actor.state !== "ready" && (actor.model ?? name) === name);
  if (absent.some((actor) => actor.restarts || actor.state === "restarting")) return "restarting";
  return absent.length ? "starting" : "unavailable";
}

function show(state) {
  if (byId("open").hidden) {
    byId("locked").hidden = true;
    byId("open").hidden = false;
    byId("forget").hidden = !hasKey();
    byId("prompt").focus({ preventScroll: true });
  }
  showHealth(state ? healthOf(state) : "unreachable");
  showLive(state);
  if (!state) return;
  document.title = `${state.name} · Octavo`;
  setText(byId("name"), state.name);
  listModels(state);
  if (!state.model) {
    if (state.models) setText(byId("facts"), "");
    return;
  }
  const { device_type, dtype, max_length, adapters, generates } = state.model;
  const task = generates ? "" : " · does not generate";
  setText(byId("facts"), `${device_type} · ${dtype} · context ${max_length.toLocaleString("en")}${task}`);
  useModel(state.model);
  listAdapters(adapters);
}

async function askForKey() {
  showHealth("locked");
  byId("open").hidden = byId("forget").hidden = true;
  byId("locked").hidden = false;
  byId("key-error").hidden = !hasKey();
  byId("key").value = "";
  byId("key").focus();
  await next(byId("unlock"), "submit");
  setKey(byId("key").value.trim());
}

addEventListener("submit", (event) => event.preventDefault());
byId("forget").addEventListener("click", () => {
  setKey("");
  location.reload();
});

for (;;) {
  const outcome = await readState(chosenModel()).catch((failure) => failure);
  if (outcome.status === 401) {
    await askForKey();
    continue;
  }
  show(outcome instanceof Error ? null : outcome);
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  if (document.hidden) await next(document, "visibilitychange");
}
