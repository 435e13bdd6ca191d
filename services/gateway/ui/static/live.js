// The live view. The server gives running totals, so a rate or a latency is the difference between two samples.

import { byId, element, setText } from "./dom.js";
import { amount, counted, duration, percent } from "./format.js";

const WINDOW_S = 60;
const UNKNOWN = "–";
const LATENCIES = {
  queued_s: "In the queue",
  first_token_s: "First token",
  inter_token_s: "Between tokens",
  request_s: "Whole request",
};
const ROLES = ["supervisor", "gateway", "tokenizer", "scheduler", "worker"];
let samples = [];

const sum = (values) => values.reduce((total, value) => total + value, 0);

function record(state) {
  const atS = performance.now() / 1000;
  const own = state.actors.filter((actor) => (actor.model ?? state.name) === state.name);
  const tokenizer = own.find((actor) => actor.role === "tokenizer")?.pid;
  // Totals begin again with each tokenizer.
  samples = samples.filter((sample) => sample.tokenizer === tokenizer && atS - sample.atS <= WINDOW_S);
  const last = samples.at(-1);
  const rate = last && (state.totals.generated_tokens - last.totals.generated_tokens) / (atS - last.atS);
  samples.push({ ...state, atS, tokenizer, rate });
}

/** The mean is exact. Of the 95th percentile, a histogram knows only the bucket. */
function latency(now, before) {
  const counts = now.counts.map((count, bucket) => count - before.counts[bucket]);
  const all = sum(counts);
  if (!all) return [UNKNOWN, UNKNOWN];
  const bound = now.bounds.find((_, bucket) => sum(counts.slice(0, bucket + 1)) >= 0.95 * all);
  const p95 = bound ? `≤ ${duration(bound)}` : `> ${duration(now.bounds.at(-1))}`;
  return [duration((now.total - before.total) / all), p95];
}

function draw(id, figure, note, measure, top = 1) {
  const node = byId(id);
  setText(node.querySelector("b"), figure);
  setText(node.querySelector("p"), note);
  const known = samples.filter((sample) => measure(sample) !== undefined);
  const highest = Math.max(top, ...known.map(measure));
  const points = known.map((sample) => [sample.atS - known.at(-1).atS, -measure(sample) / highest]);
  const floor = points.length
    ? [
        [0, 0],
        [points[0][0], 0],
      ]
    : [];
  node.querySelector("svg").setAttribute("viewBox", `${-WINDOW_S} -1 ${WINDOW_S} 1`);
  node.querySelector("polyline").setAttribute("points", points.join(" "));
  node.querySelector("polygon").setAttribute("points", [...points, ...floor].join(" "));
}

function fill(id, rows) {
  const body = byId(id).tBodies[0];
  const made = rows.map((cells) => element("tr", {}, ...cells.map((cell) => element("td", {}, cell))));
  const fresh = element("tbody", {}, ...made);
  if (!fresh.isEqualNode(body)) body.replaceWith(fresh);
}

function actorRows(actors) {
  const manyHosts = new Set(actors.map((actor) => actor.host)).size > 1;
  const order = (actor) =>
    `${actor.model ?? ""} ${ROLES.indexOf(actor.role)} ${actor.host} ${actor.replica} ${actor.rank}`;
  const sorted = [...actors].sort((one, other) => order(one).localeCompare(order(other), "en", { numeric: true }));
  return sorted.map(({ role, model, replica, rank, host, pid, state, restarts }) => {
    const notes = [
      model,
      replica != null && `replica ${replica}, rank ${rank}`,
      manyHosts && host,
      restarts && counted(restarts, "restart"),
    ];
    const note = element("span", { className: "note" }, notes.filter(Boolean).join(" · "));
    const name = element("span", {}, `${role} `, note);
    return [name, String(pid || UNKNOWN), element("span", { className: `state ${state}` }, state)];
  });
}

function modelRow({ name, state, error }) {
  const label = element("span", {}, `${name} `, element("span", { className: "note" }, error));
  return [label, element("span", { className: `state ${state}` }, state)];
}

function showFigures() {
  const [first, now] = [samples[0], samples.at(-1)];
  const gained = (name) => now.totals[name] - first.totals[name];
  const peak = Math.max(0, ...samples.map((sample) => sample.rate ?? 0));
  const rateNote = `peak ${amount(peak)} · ${amount(now.totals.generated_tokens)} generated in all`;
  draw("rate", now.rate === undefined ? UNKNOWN : amount(now.rate), rateNote, (sample) => sample.rate);

  const requests = (sample) => sample.running + sample.waiting;
  const queueNote = `${amount(now.running)} running · ${amount(now.waiting)} waiting`;
  const preempted = now.preemptions ? ` · ${amount(now.preemptions)} preempted` : "";
  draw("queue", amount(requests(now)), queueNote + preempted, requests, 4);

  const used = (sample) => sample.kv_pages_in_use / (sample.kv_pages || 1);
  const hits = gained("prompt_tokens")
    ? ` · ${percent(gained("cached_tokens") / gained("prompt_tokens"))} prefix hits`
    : "";
  draw("cache", percent(used(now)), `${amount(now.kv_pages_in_use)} of ${counted(now.kv_pages, "page")}${hits}`, used);

  const row = ([name, label]) => [label, ...latency(now.totals[name], first.totals[name])];
  fill("latency", Object.entries(LATENCIES).map(row));
}

/** `state` is null when the server cannot be reached. Old figures are then taken down, lest they pass for new. */
export function showLive(state) {
  byId("models").hidden = !state?.models;
  fill("models", (state?.models ?? []).map(modelRow));
  fill("actors", actorRows(state?.actors ?? []));
  if (state?.totals) {
    record(state);
    return showFigures();
  }
  samples = [];
  for (const id of ["rate", "queue", "cache"]) draw(id, UNKNOWN, "not known", () => undefined);
  fill(
    "latency",
    Object.values(LATENCIES).map((label) => [label, UNKNOWN, UNKNOWN]),
  );
}
