// @ts-check
// What the page's scripts share: its elements, and requests that carry the user's key. Text from the server or the user
// only ever becomes a text node, and the page's Content-Security-Policy forbids the other ways.

const KEY_ITEM = "lockstep-key";

/**
 * @template {Element} T
 * @param {string} selector
 * @param {new () => T} kind
 * @returns {T}
 */
export function find(selector, kind) {
  const found = document.querySelector(selector);
  if (!(found instanceof kind)) {
    throw new Error(`the page lacks ${selector}`);
  }
  return found;
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string} className
 * @param {...(Node | string)} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function make(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

const keyForm = find("#key-form", HTMLFormElement);
const keyInput = find("#key", HTMLInputElement);

/** @type {Promise<void> | undefined} */
let keyEntered;

/**
 * Shows the form in place of the page, until a key is entered.
 * @param {string} complaint
 * @returns {Promise<void>}
 */
function askForKey(complaint) {
  return (keyEntered ??= new Promise((resolve) => {
    sessionStorage.removeItem(KEY_ITEM);
    find("#key-error", HTMLElement).textContent = complaint;
    find("#main", HTMLElement).hidden = find("#state", HTMLElement).hidden = true;
    keyForm.hidden = false;
    keyInput.focus();
    keyForm.onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem(KEY_ITEM, keyInput.value.trim());
      keyForm.reset();
      keyForm.hidden = true;
      keyEntered = undefined;
      resolve();
    };
  }));
}

/**
 * Asks for a key as often as the server wants one, and throws the message of any other refusal.
 * @param {string} path relative, so that a proxy may serve the page below a prefix
 * @param {() => AbortSignal} signal for each attempt
 * @param {object} [body]
 * @returns {Promise<Response>}
 */
export async function request(path, signal, body) {
  for (;;) {
    const key = sessionStorage.getItem(KEY_ITEM);
    const response = await fetch(path, {
      method: body ? "POST" : "GET",
      headers: { "Content-Type": "application/json", ...(key ? { Authorization: `Bearer ${key}` } : {}) },
      body: body ? JSON.stringify(body) : null,
      cache: "no-store",
      signal: signal(),
    });
    if (response.ok) {
      return response;
    }
    /** @type {{error?: {message: string}}} */
    const refusal = await response.json().catch(() => ({}));
    const message = refusal.error?.message ?? `The server answered ${response.status}.`;
    if (response.status !== 401) {
      throw new Error(message);
    }
    await askForKey(key ? message : "");
  }
}

/**
 * @param {unknown} error
 * @returns {string}
 */
export function describe(error) {
  return error instanceof Error ? error.message : String(error);
}
