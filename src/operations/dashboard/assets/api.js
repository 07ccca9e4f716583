// Talking to the server.

import { queryOf, setServerTime } from "./format.js";

/** @import { LooseFields } from "./format.js" */
/** @import { Answers } from "./types.js" */

const TOKEN = "relaybus-token";
const READ_TIMEOUT_MS = 60_000;
/** A little more than the server waits for its database. */
const TIME_TIMEOUT_MS = 3500;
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
 * @param {string} [sentAt] The server refuses a change that arrives long after this.
 */
async function request(path, timeoutMs, body, sentAt) {
  const headers = new Headers(body && { "content-type": "application/json" });
  if (sentAt) headers.set("relaybus-sent-at", sentAt);
  if (hasToken()) headers.set("authorization", `Bearer ${sessionStorage.getItem(TOKEN)}`);
  const response = await fetch(new URL(`../api/${path}`, import.meta.url), {
    method: body ? "POST" : "GET",
    headers,
    body: JSON.stringify(body),
    signal: AbortSignal.timeout(timeoutMs),
  }).catch(() => {
    throw new Error("the server does not answer");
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
 * The database's time. It fails within seconds if that or the server does not answer.
 * @returns {Promise<string>}
 */
export async function askTime() {
  const { now } = await request("now", TIME_TIMEOUT_MS);
  setServerTime(now);
  return now;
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
export async function dryRun(route, body) {
  return request(route, READ_TIMEOUT_MS, { ...body, dryRun: true }, await askTime());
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
  const sentAt = await askTime();
  try {
    return await request(route, CHANGE_TIMEOUT_MS, body, sentAt);
  } catch (error) {
    throw error instanceof Refusal ? error : new OutcomeUnknown(messageOf(error));
  }
}
