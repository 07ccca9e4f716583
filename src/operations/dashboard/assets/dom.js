// The page is drawn with Preact: `h` describes an element, and `render` updates the screen to match a description.
// An element keeps its focus, its selection and what was typed into it for as long as its `key` stays the same.

export { Fragment, h, render } from "./vendor/preact.mjs";

/** @typedef {import("./vendor/preact.mjs").VNode<any> | string | number | false | null | undefined | Children} Child */
/** @typedef {{ readonly [index: number]: Child, readonly length: number }} Children */

/** @param {string} selector Of an element that the page always has. */
export const $ = (selector) => /** @type {HTMLElement} */ (document.querySelector(selector));
