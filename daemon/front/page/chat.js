// @ts-check
// The chat box.

import { describe, find, make, request } from "./common.js";

/**
 * @typedef {{role: "user" | "assistant", content: string}} Message
 * @typedef {{error?: {message: string}, usage?: {completion_tokens: number} | null,
 *   choices: {delta: {content?: string | null, reasoning_content?: string}, finish_reason: string | null}[]}} Chunk
 */

const form = find("#chat", HTMLFormElement);
const input = find("#prompt", HTMLTextAreaElement);
const log = find("#messages", HTMLElement);
const stopButton = find("#stop", HTMLButtonElement);

/** @type {Message[]} */
let conversation = [];
/** @type {AbortController | undefined} */
let underWay;

/**
 * Throws if the stream reports an error, or is cut short.
 * @param {Response} response
 * @returns {AsyncGenerator<Chunk>}
 */
async function* chunksOf(response) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let text; (text = (await reader?.read())?.value); ) {
    const lines = (unfinished + text).split("\n");
    unfinished = lines.pop() ?? "";
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") {
        return;
      }
      /** @type {Chunk} */
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) {
        throw new Error(chunk.error.message);
      }
      yield chunk;
    }
  }
  throw new Error("The connection was lost.");
}

let frameRequested = false;

/**
 * Keeps the end of the log in view, unless the reader has scrolled away from it. Measuring lays the log out, so that is
 * done once a frame, however many tokens come.
 * @param {() => void} change
 * @returns {void}
 */
function follow(change) {
  if (!frameRequested) {
    frameRequested = true;
    const wasAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    requestAnimationFrame(() => {
      frameRequested = false;
      log.scrollTop = wasAtEnd ? log.scrollHeight : log.scrollTop;
    });
  }
  change();
}

/**
 * @param {Text} reply grows as the tokens come
 * @param {HTMLElement} thoughts likewise, for a model that reasons first
 * @param {Message[]} messages
 * @param {AbortSignal} signal
 * @returns {Promise<string>} a line about it
 */
async function generate(reply, thoughts, messages, signal) {
  const model = find("#model", HTMLSelectElement).value;
  const body = { model, messages, stream: true, stream_options: { include_usage: true } };
  const startedMs = performance.now();
  let tokens = 0;
  let ending = "";
  for await (const { choices, usage } of chunksOf(await request("v1/chat/completions", () => signal, body))) {
    const { content, reasoning_content: reasoning } = choices[0]?.delta ?? {};
    follow(() => {
      thoughts.append(...(reasoning ? [reasoning] : []));
      reply.appendData(content ?? "");
    });
    ending = choices[0]?.finish_reason === "length" ? " · the context is full" : ending;
    tokens = usage?.completion_tokens ?? tokens;
  }
  return `${model} · ${tokens} tokens in ${((performance.now() - startedMs) / 1000).toFixed(1)} s${ending}`;
}

/**
 * @param {AbortController | undefined} controller
 * @returns {void}
 */
function setUnderWay(controller) {
  underWay = controller;
  stopButton.hidden = !controller;
  find("#send", HTMLButtonElement).hidden = !!controller;
}

/**
 * A turn that gets no reply is left out of the conversation, since templates want the roles to alternate.
 * @param {string} content
 * @returns {Promise<void>}
 */
async function converse(content) {
  const turns = conversation;
  const reply = new Text();
  const thoughts = make("blockquote", "muted");
  const note = make("small", "muted");
  const controller = new AbortController();
  log.append(make("article", "user", make("p", "", content)));
  log.append(make("article", "assistant", thoughts, make("p", "", reply), note));
  log.scrollTop = log.scrollHeight;
  setUnderWay(controller);
  /** @type {Message[]} */
  const messages = [...turns, { role: "user", content }];
  const outcome = await generate(reply, thoughts, messages, controller.signal).catch((error) => {
    note.className = controller.signal.aborted ? "muted" : "error";
    return controller.signal.aborted ? "stopped" : describe(error);
  });
  follow(() => note.append(outcome));
  if (reply.data) {
    turns.push({ role: "user", content }, { role: "assistant", content: reply.data });
  } else {
    reply.parentElement?.remove();
  }
  setUnderWay(undefined);
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (!underWay && input.value.trim()) {
    converse(input.value);
    input.value = "";
  }
});
input.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    form.requestSubmit();
  }
});
stopButton.addEventListener("click", () => underWay?.abort());
find("#clear", HTMLButtonElement).addEventListener("click", () => {
  underWay?.abort();
  conversation = [];
  log.replaceChildren();
});
