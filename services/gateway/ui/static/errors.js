// Says why a message got no answer, in the page's own words, and takes that down once it no longer holds.

import { byId, setText } from "./dom.js";
import { amount, counted } from "./format.js";
import { blame, labelOf } from "./settings.js";

const banner = byId("error");
// An outage may fall between two readings of the state. Its message then stays for long enough to be read.
const READING_TIME_MS = 5000;
const TOO_MANY_TOKENS = /(?:has|at least) (\d+) tokens, and the limit\D*(\d+)/;
const TOO_MANY_CHARACTERS = /has \d+ characters|body is larger than/;
const TOO_LITTLE_ROOM = /room for (\d+)/;
const IMAGE_FIELD = /^messages\[\d+\]\.content\[(\d+)\]$/;
let health = "connecting";
let outage = null;
let isAboutLength = false;

/** The server's reasons name the API's fields, and options that the page lacks. Returns the text and its setting. */
function explain({ message, field, isOutage }, hasHistory) {
  if (isOutage && health.endsWith("starting")) return [`The server is ${health}. Send again once it is ready.`];
  const subject = hasHistory ? "This chat" : "This prompt";
  const remedy = hasHistory ? "press Clear to start a new chat" : "shorten the prompt";
  const tokens = TOO_MANY_TOKENS.exec(message);
  if (tokens || (!labelOf(field) && TOO_MANY_CHARACTERS.test(message))) {
    const figures = tokens ? `: it has ${amount(+tokens[1])} tokens, and the limit is ${amount(+tokens[2])}` : "";
    const advice = hasHistory ? `Shorten your message, or ${remedy}. The message stays in the box.` : "Shorten it.";
    return [`${subject} is too long for the model${figures}. ${advice}`];
  }
  const image = IMAGE_FIELD.exec(field ?? "");
  if (image) return [message.replace(`${field}:`, `Attachment ${+image[1] + 1}`)];
  const room = field === "max_tokens" && TOO_LITTLE_ROOM.exec(message);
  if (room) {
    const advice = `Lower Max tokens, or ${remedy}.`;
    return [`${subject} leaves room for ${counted(+room[1], "token")} of answer. ${advice}`, field];
  }
  const reason = message.replace(`${field}: `, "").replace(/\b[a-z]+_[a-z_]+\b/g, (name) => labelOf(name) ?? name);
  return labelOf(field) ? [`${labelOf(field)}: ${reason}`, field] : [reason];
}

function showBanner(text) {
  banner.hidden = !text;
  setText(banner, text);
}

export function clearError() {
  outage = null;
  isAboutLength = false;
  showBanner("");
  blame(null);
}

/** The reason stands beside its setting if it has one, and otherwise above the message box. */
export function showError(failure, hasHistory) {
  clearError();
  const [text, field] = explain(failure, hasHistory);
  isAboutLength = TOO_LITTLE_ROOM.test(failure.message);
  if (field && blame(field, text)) return;
  showBanner(text);
  if (failure.isOutage) outage = { atMs: performance.now() };
  byId("composer").scrollIntoView({ block: "nearest" });
}

/** Called with each reading of the server's state. */
export function noteHealth(now) {
  const changed = now !== health;
  health = now;
  if (outage && now === "ready" && (changed || performance.now() - outage.atMs > READING_TIME_MS)) clearError();
}

// Any edit outdates a refusal of the request as a whole. An outage does not end with an edit.
for (const id of ["prompt", "settings"]) {
  byId(id).addEventListener("input", () => {
    if (isAboutLength) clearError();
    else if (!outage) showBanner("");
  });
}
