// Talking to the server.

import { queryOf } from "./format.js";

/** @import { LooseFields } from "./format.js" */
/** @import { Answers } from "./types.js" */

const TOKEN = "relaybus-token";
const READ_TIMEOUT_MS = 60_000;
const CHANGE_TIMEOUT_MS = 10 * 60_000;

/** The server has turned a request down, so it did not carry it out. */
export class Refusal extends Error {
  needsToken = false;
}

/** A change was sent, and no word came of what became of it. */
export class OutcomeUnknown extends Error {}

/** @param {unknown} error */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));

/** @param {string} token */
export const keepToken = (token) => sessionStorage.setItem(TOKEN, token);

export const hasToken = () => sessionStorage.getItem(TOKEN) != null;

/**
 * @param {string} path
 * @param {number} timeoutMs
 * @param {object} [body]
 */
async function request(path, timeoutMs, body) {
  const headers = new Headers(body && { "content-type": "application/json" });
  if (hasToken()) headers.set("authorization", `Bearer ${sessionStorage.getItem(TOKEN)}`);
  const response = await fetch(new URL(`../api/${path}`, import.meta.url), {
    method: body ? "POST" : "GET",
    headers,
    body: JSON.stringify(body),
    signal: AbortSignal.timeout(timeoutMs),
  });
  const answer = await response.json().catch(() => null);
  if (response.ok && answer) return answer;

  const message = answer?.error ?? `the answer, of status ${response.status}, cannot be read`;
  if (response.status < 400 || response.status >= 500) throw new Error(message);
  const refusal = new Refusal(message);
  refusal.needsToken = response.headers.get("www-authenticate") === "Bearer";
  throw refusal;
}

/**
 * @template {keyof Answers} Route
 * @param {Route} route
 * @param {LooseFields} fields
 * @returns {Promise<Answers[Route]>}
 */
export function get(route, fields = {}) {
  return request(route + queryOf(fields), READ_TIMEOUT_MS);
}

/**
 * Asks what a change would do.
 * @template {keyof Answers} Route
 * @param {Route} route
 * @param {object} body
 * @returns {Promise<Answers[Route]>}
 */
export function dryRun(route, body) {
  return request(route, READ_TIMEOUT_MS, { ...body, dryRun: true });
}

/**
 * Only a refusal shows that a change was not made. A connection that breaks, a proxy that gives up
 * and a database that stops answering can all come after the write.
 * @template {keyof Answers} Route
 * @param {Route} route
 * @param {object} body
 * @returns {Promise<Answers[Route]>}
 */
export async function change(route, body) {
  try {
    return await request(route, CHANGE_TIMEOUT_MS, body);
  } catch (error) {
    throw error instanceof Refusal ? error : new OutcomeUnknown(messageOf(error));
  }
}
