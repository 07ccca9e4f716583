// Changes what is on the screen into a new drawing of it. Whatever has stayed the same is left alone, and so
// keeps the keyboard's focus, a selection and a click that is under way.

/**
 * Nodes of one kind can be changed into each other. A button is its action, and a form holds what was typed,
 * so each of those is kept or replaced as a whole.
 * @param {Node} node
 */
function kindOf(node) {
  if (node instanceof HTMLButtonElement) return `button ${node.value} ${node.textContent}`;
  return node instanceof HTMLElement ? `${node.nodeName} ${node.dataset.key ?? ""}` : node.nodeName;
}

/**
 * @param {Element} shown
 * @param {Element} drawn
 */
function copyAttributes(shown, drawn) {
  for (const name of shown.getAttributeNames()) {
    if (!drawn.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of drawn.attributes) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
}

/**
 * @param {Node} shown
 * @param {Node} drawn Of the same kind. It gives up its children.
 */
export function patch(shown, drawn) {
  if (shown instanceof HTMLButtonElement || shown instanceof HTMLFormElement || shown.isEqualNode(drawn)) return;
  if (!(shown instanceof Element && drawn instanceof Element)) {
    shown.nodeValue = drawn.nodeValue;
    return;
  }
  copyAttributes(shown, drawn);
  // Moving a node would take its focus, so only those before a match are removed.
  let rest = [...shown.childNodes];
  for (const child of [...drawn.childNodes]) {
    const at = rest.findIndex((old) => kindOf(old) === kindOf(child));
    if (at < 0) {
      shown.insertBefore(child, rest[0] ?? null);
      continue;
    }
    rest.slice(0, at).forEach((old) => old.remove());
    patch(rest[at], child);
    rest = rest.slice(at + 1);
  }
  rest.forEach((old) => old.remove());
}
