// The reader's place: how far the page is scrolled, and what has the keyboard's focus.

import { $ } from "./dom.js";

/** @typedef {{ top: number, focus: string | null }} Place */

/**
 * By the entries of the browser's history.
 * @type {Map<string, Place>}
 */
const places = new Map();

/** The entry that is on the screen. */
let entry = "";

history.scrollRestoration = "manual";

/** A selector that finds the focused element again in a new drawing. */
function focused() {
  const element = document.activeElement;
  const name = ["data-key", "name", "value", "href"].find((it) => element?.hasAttribute(it));
  if (!element?.closest("main") || !name) return null;
  return `main ${element.localName}[${name}="${CSS.escape(element.getAttribute(name) ?? "")}"]`;
}

/**
 * Draws the current address. Back and Forward return to where the reader was, another page begins at its top,
 * and anything else stays where it is.
 * @param {boolean} isSamePage
 * @param {() => void} draw
 */
export function keepingPlace(isSamePage, draw) {
  const here = { top: scrollY, focus: focused() };
  const former = entry;
  places.set(former, here);
  if (typeof history.state !== "string") history.replaceState(String(Math.random()), "");
  entry = history.state;
  draw();

  const place = places.get(entry) ?? (isSamePage ? here : { top: 0, focus: former && "main" });
  if (entry !== former) scrollTo(0, place.top);
  if (place.focus && (entry !== former || focused() == null)) {
    ($(place.focus) ?? $("main")).focus({ preventScroll: true });
  }
}
