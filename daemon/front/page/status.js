// @ts-check
// Polls /status, and shows it.

import { describe, find, make, request } from "./common.js";
import { Plot } from "./plot.js";

/**
 * @typedef {{rank: number, replica: number, pid: number, device: string | null, device_name: string | null,
 *   stage: string | null, first_layer: number, layer_count: number, weight_bytes: number, kv_bytes: number,
 *   resident_bytes: number}} Rank
 * @typedef {{replica: number, state: string, healthy: boolean, fingerprint: string | null, error: string | null,
 *   running: number, waiting: number, kv_pages_used: number, kv_pages_total: number, recoveries: number}} Replica
 * @typedef {{name: string, path: string | null, source: string, rank: number, pool_bytes: number,
 *   requests: number}} Adapter
 * @typedef {{state: string, generation: number, running: number, waiting: number, kv_pages_used: number,
 *   kv_pages_cached: number, kv_pages_total: number, prompt_tokens: number, generated_tokens: number,
 *   drafted_by_position: number[], accepted_by_position: number[], ranks: Rank[], adapters: Adapter[],
 *   replicas: Replica[], fingerprint: string | null, change: string | null}} Status
 */

const PERIOD_MS = 1000;
const TIMEOUT_MS = 10_000;
const MAX_ROWS = 500;

const throughput = new Plot("#throughput");
const queue = new Plot("#queue");
const kv = new Plot("#kv", "%");
const state = find("#state", HTMLElement);
const modelChoice = find("#model", HTMLSelectElement);

/** @type {{ms: number, status: Status} | undefined} */
let previous;
/** @type {string | undefined} */
let baseName;
/** @type {Map<Element, string>} */
const shown = new Map();

/**
 * Leaves an element alone while its content stays the same, so that a selection or an open menu survives.
 * @template T
 * @param {Element} parent
 * @param {T[]} items
 * @param {(item: T) => Node} render
 * @returns {void}
 */
function fill(parent, items, render) {
  const content = JSON.stringify(items);
  if (shown.get(parent) !== content) {
    shown.set(parent, content);
    parent.replaceChildren(...items.map(render));
  }
}

/**
 * @param {(string | number)[]} cells
 * @returns {HTMLTableRowElement}
 */
function row(cells) {
  return make("tr", "", ...cells.map(String).map((text) => Object.assign(make("td", "", text), { title: text })));
}

/**
 * @param {number} bytes
 * @returns {string}
 */
function size(bytes) {
  const power = bytes < 2 ** 20 ? 1 : bytes < 2 ** 30 ? 2 : 3;
  return bytes ? `${(bytes / 1024 ** power).toFixed(power > 1 ? 1 : 0)} ${"KMG"[power - 1]}iB` : "";
}

/**
 * @param {Status} status
 * @returns {void}
 */
function showPlots(status) {
  const ms = performance.now();
  if (previous) {
    const { ms: then, status: before } = previous;
    /** @type {(total: "generated_tokens" | "prompt_tokens") => number} */
    const rate = (total) => (1000 * Math.max(status[total] - before[total], 0)) / (ms - then);
    throughput.add(ms, [rate("generated_tokens"), rate("prompt_tokens")]);
  }
  previous = { ms, status };
  queue.add(ms, [status.running, status.waiting]);
  kv.add(ms, [status.kv_pages_used, status.kv_pages_cached].map((pages) => (100 * pages) / (status.kv_pages_total || 1)));
}

/**
 * @param {Status} status
 * @returns {void}
 */
function showTables({ generation, ranks, adapters }) {
  find("#generation", HTMLElement).textContent = `generation ${generation}`;
  const rankCells = ranks.map((rank) => [
    rank.rank,
    rank.device === "cpu" ? rank.device : [rank.device, rank.device_name].join(" "),
    rank.stage ?? "",
    rank.layer_count ? `${rank.first_layer}–${rank.first_layer + rank.layer_count - 1}` : "",
    rank.pid || "",
    ...[rank.weight_bytes, rank.kv_bytes, rank.resident_bytes].map(size),
  ]);
  fill(find("#ranks", HTMLElement), rankCells, row);

  const cut = adapters.length > MAX_ROWS ? `, of which the first ${MAX_ROWS} are shown` : "";
  find("#adapter-count", HTMLElement).textContent = `${adapters.length || "none"} loaded${cut}`;
  const adapterCells = adapters
    .slice(0, MAX_ROWS)
    .map((each) => [
      each.name,
      each.path ?? "",
      each.source.replace("_", " "),
      each.rank,
      size(each.pool_bytes),
      each.requests,
    ]);
  fill(find("#adapters", HTMLElement), adapterCells, row);
}

/**
 * @param {Status} status
 * @returns {void}
 */
function showReplicas({ replicas, ranks, fingerprint, change }) {
  const notes = [fingerprint && `weights ${fingerprint}`, change && `${change} under way`];
  find("#weights", HTMLElement).textContent = notes.filter(Boolean).join(", ");
  const cells = replicas.map((each) => {
    const own = ranks.filter((rank) => rank.replica === each.replica).map((rank) => rank.rank);
    return [
      each.replica,
      each.state === "ready" && !each.healthy ? "not answering" : each.state,
      each.fingerprint ?? "",
      own.length > 1 ? `${own[0]}–${own.at(-1)}` : own.join(""),
      each.running,
      each.waiting,
      each.kv_pages_total ? `${Math.round((100 * each.kv_pages_used) / each.kv_pages_total)}%` : "",
      each.recoveries,
    ];
  });
  fill(find("#replicas", HTMLElement), cells, row);
  const errors = replicas.filter((each) => each.error).map((each) => `Replica ${each.replica}: ${each.error}.`);
  find("#replica-errors", HTMLElement).textContent = errors.join(" ");
}

/**
 * A step that checks a draft gives one token more than it accepts.
 * @param {Status} status
 * @returns {void}
 */
function showSpeculation({ drafted_by_position: drafted, accepted_by_position: accepted }) {
  const drafts = drafted[0] ?? 0;
  find("#speculation", HTMLElement).hidden = !drafts;
  const tokens = 1 + accepted.reduce((sum, count) => sum + count, 0) / (drafts || 1);
  find("#draft-yield", HTMLElement).textContent = `${tokens.toFixed(2)} tokens a step with a draft, since the start`;
  const cells = drafted.filter(Boolean).map((count, position) => {
    const right = accepted[position] ?? 0;
    return [position, count, right, `${Math.round((100 * right) / count)}%`];
  });
  fill(find("#positions", HTMLElement), cells, row);
}

/**
 * A chosen adapter stays in the menu after it is unloaded, so that the chat never moves to another model unasked.
 * @param {string} base
 * @param {Adapter[]} adapters
 * @returns {void}
 */
function showModels(base, adapters) {
  const chosen = modelChoice.value || base;
  const names = new Set([base, ...adapters.map((each) => each.name), chosen]);
  fill(modelChoice, [...names], (name) => new Option(name, name, false, name === chosen));
  find("#model-name", HTMLElement).textContent = base;
}

/**
 * @param {string} path
 * @returns {Promise<any>}
 */
async function get(path) {
  return (await request(path, () => AbortSignal.timeout(TIMEOUT_MS))).json();
}

/** @returns {Promise<void>} */
async function refresh() {
  /** @type {Status} */
  const status = await get("status");
  find("#main", HTMLElement).hidden = false;
  state.textContent = state.dataset.state = status.state;
  showPlots(status);
  showReplicas(status);
  showTables(status);
  showSpeculation(status);
  if (status.state === "ready" || status.state === "asleep") {
    showModels((baseName ??= String((await get("v1/models")).data[0].id)), status.adapters);
  }
}

/** @returns {Promise<void>} */
async function poll() {
  try {
    await refresh();
  } catch (error) {
    // It may come back with another model.
    previous = baseName = undefined;
    state.dataset.state = "unreachable";
    state.textContent = error instanceof TypeError || error instanceof DOMException ? "unreachable" : describe(error);
  }
  state.hidden = false;
  setTimeout(poll, PERIOD_MS);
}

poll();
