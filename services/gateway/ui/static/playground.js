// Sending prompts, and the two transcripts: one for chat, and one for plain completion.

import { stream } from "./api.js";
import { allowImages, attached, contentOf, setAttached } from "./attachments.js";
import { byId, element } from "./dom.js";
import { clearError, showError } from "./errors.js";
import { readSettings, suitModel } from "./settings.js";
import { load, store } from "./storage.js";
import { Turn } from "./turn.js";

const [prompt, transcript] = ["prompt", "transcript"].map(byId);
const [send, again, clear] = ["send", "again", "clear"].map(byId);
const modes = byId("toolbar").elements.mode;
const turns = { chat: [], completion: [] };
const FOLLOW_WITHIN_PX = 40;
const LEAST_PAUSE_MS = 25;
const PAUSE_PER_LAYOUT = 5;
const DOUBLE_CLICK_MS = 400;
// Until the model has loaded, nothing is ruled out.
let model = { has_chat_template: true };
let running = null;
// The message in the box was sent, and got no answer.
let unanswered = false;
let following = true;
let timer = null;
let pauseMs = 0;
let lastTopPx = 0;

const isChat = () => modes.value === "chat";
const images = () => (isChat() ? attached() : []);
const hasMessage = () => prompt.value.trim() !== "" || images().length > 0;
const canResend = () => unanswered && hasMessage();

function invitation() {
  if (isChat()) return ["Write a message", "Ask something. Each message is sent with those before it."];
  if (model.has_encoder) return ["Write the encoder's input", "This model reads your text and writes a new one."];
  const reason = model.has_chat_template ? "Nothing is added to it." : "It has no chat template, so chat is off.";
  return ["Write the start of a text", `The model goes on from your text. ${reason}`];
}

function render() {
  const [placeholder, hint] = invitation();
  const nodes = turns[modes.value].map((turn) => turn.node);
  const shown = nodes.length ? nodes : [element("p", { className: "hint" }, hint)];
  // Only what has changed is touched, since a screen reader reads out whatever is added.
  for (const node of [...transcript.children]) if (!shown.includes(node)) node.remove();
  transcript.append(...shown.filter((node) => !node.isConnected));
  prompt.placeholder = placeholder;
  byId("system").hidden = !isChat();
  allowImages(isChat(), model.takes_images);
  send.textContent = running ? "Stop" : "Send";
  clear.disabled = Boolean(running) || !nodes.length;
  again.disabled = Boolean(running) || !(nodes.length || canResend());
  for (const mode of modes) mode.disabled = Boolean(running) || (mode.value === "chat" && !model.has_chat_template);
  follow();
}

/** Keeps the end in view, unless the user has scrolled away. */
function follow() {
  const heightPx = transcript.scrollHeight;
  if (following) transcript.scrollTop = heightPx;
}

/** Laying out a long answer is slow, so it is done less often as it grows, and Stop always gets its turn. */
function showSoon(turn) {
  timer ??= setTimeout(() => {
    const beganMs = performance.now();
    turn.showAdded();
    follow();
    pauseMs = Math.max(LEAST_PAUSE_MS, PAUSE_PER_LAYOUT * (performance.now() - beganMs));
    timer = null;
  }, pauseMs);
}

function request(content, earlier, { system, options }) {
  if (!isChat()) return ["v1/completions", { ...options, prompt: content }];
  const opening = system ? [{ role: "system", content: system }] : [];
  const messages = [...opening, ...earlier.flatMap((turn) => turn.messages), { role: "user", content }];
  return ["v1/chat/completions", { ...options, messages }];
}

/** Answers `text` after the `earlier` turns. If that ends with nothing to show, all is put back as it was. */
async function answer(text, files, earlier, typed) {
  clearError();
  const settings = readSettings();
  unanswered = typed && !settings;
  if (!settings) return render();
  const [mode, before] = [modes.value, turns[modes.value]];
  const turn = new Turn(text, files, settings.options, isChat());
  // A completion's prompt stays, to be changed and tried again.
  const taken = typed && isChat();
  if (taken) prompt.value = "";
  if (taken) setAttached([]);
  turns[mode] = [...earlier, turn];
  running = new AbortController();
  following = true;
  render();
  prompt.focus();
  let refusal = null;
  try {
    turn.content = await contentOf(text, files);
    for await (const chunk of stream(...request(turn.content, earlier, settings), running.signal)) {
      turn.add(chunk);
      showSoon(turn);
    }
    turn.end();
  } catch (failure) {
    const stopped = running.signal.aborted;
    turn.end(stopped ? "stopped" : `failed: ${failure.message}`);
    if (!stopped) refusal = failure;
    if (turn.isEmpty) {
      turns[mode] = before;
      unanswered = typed;
      if (taken) prompt.value = [text, prompt.value].filter(Boolean).join("\n");
      if (taken) setAttached([...files, ...attached()]);
    }
  }
  running.abort();
  clearTimeout(timer);
  running = timer = null;
  pauseMs = 0;
  render();
  if (refusal) showError(refusal, isChat() && earlier.length > 0);
}

function sendTyped() {
  if (!running && hasMessage()) answer(prompt.value, images(), turns[modes.value], true);
}

function answerAgain() {
  const shown = turns[modes.value];
  if (canResend()) sendTyped();
  else answer(shown.at(-1).prompt, shown.at(-1).images, shown.slice(0, -1), false);
}

/** A button's meaning changes with its first click, so the second of a double click, or a double tap, is dropped. */
function onSingleClick(button, act) {
  let lastMs = -Infinity;
  prompt.addEventListener("input", () => (lastMs = -Infinity));
  button.addEventListener("click", ({ detail, timeStamp }) => {
    const isRepeat = detail > 1 || timeStamp - lastMs < DOUBLE_CLICK_MS;
    lastMs = timeStamp;
    if (isRepeat) prompt.focus();
    else act();
  });
}

/** Another model may be served at the same address while the page stays open. */
export function useModel(facts) {
  const names = ["has_chat_template", "has_encoder", "takes_images", "max_length"];
  if (names.every((fact) => facts[fact] === model[fact])) return;
  model = facts;
  if (!model.has_chat_template) modes.value = "completion";
  suitModel(model);
  render();
}

// If the answer ends while Stop is held down, the button is Send by the time of the click.
let pressedStop = false;
send.addEventListener("pointerdown", () => (pressedStop = Boolean(running)));
send.addEventListener("keydown", () => (pressedStop = Boolean(running)));
onSingleClick(send, () => (running || pressedStop ? running?.abort() : sendTyped()));
send.addEventListener("click", () => (pressedStop = false));
onSingleClick(again, answerAgain);
prompt.addEventListener("input", () => {
  unanswered &&= prompt.value !== "";
  render();
});
prompt.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!event.repeat) sendTyped();
});
addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && running?.abort());
clear.addEventListener("click", () => {
  turns[modes.value] = [];
  clearError();
  render();
  prompt.focus();
});
byId("toolbar").addEventListener("change", () => {
  store("mode", modes.value);
  clearError();
  render();
});
transcript.addEventListener("scroll", () => {
  const { scrollTop, scrollHeight, clientHeight } = transcript;
  // Text may arrive between a scroll and its event, so being far from the end does not show that the user left it.
  if (scrollHeight - scrollTop - clientHeight < FOLLOW_WITHIN_PX) following = true;
  else if (scrollTop < lastTopPx) following = false;
  lastTopPx = scrollTop;
});
transcript.addEventListener("grown", follow);
modes.value = load("mode") ?? "chat";
render();
