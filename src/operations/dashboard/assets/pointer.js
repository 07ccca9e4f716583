// Keeps a click from landing on a button that it was not aimed at.
//
// A row leaves a list and the next takes its place, Pause turns into Resume, a dialog opens or
// closes. The second half of a double click would then hit whatever has come to lie under the
// pointer. So a button that arrives there is disabled for a moment.

const DISABLED_MS = 1000;

let pointer = { x: -1, y: -1 };
for (const name of /** @type {const} */ (["pointermove", "pointerdown"])) {
  addEventListener(name, (event) => {
    pointer = { x: event.clientX, y: event.clientY };
  });
}

/** A button that changes something has a `value`, which tells it from its like in other rows. */
function buttonUnderPointer() {
  const button = document.elementFromPoint(pointer.x, pointer.y)?.closest("button");
  return button?.value ? button : null;
}

/** @param {() => void} change Moves things on the screen. */
export function rearrange(change) {
  const before = buttonUnderPointer();
  change();
  const after = buttonUnderPointer();
  if (!after || after === before) return;
  if (after.value === before?.value && !before.disabled) return;
  after.disabled = true;
  setTimeout(() => (after.disabled = false), DISABLED_MS);
}
