// A grid of many small links, which is one stop for the Tab key. The arrow keys move within it.

import { h } from "../core/dom.js";

function move(event) {
  const all = [...event.currentTarget.children];
  const perRow = all.filter((cell) => cell.offsetTop === all[0].offsetTop).length;
  const offset = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -perRow, ArrowDown: perRow }[event.key];
  if (!offset) return;
  event.preventDefault();
  all[all.indexOf(event.target) + offset]?.focus();
}

/** An item has an `href`, a `tone` and a `label`. It may have `text`, `chosen` and a `fill` from 0 to 1. */
export function cells(name, items) {
  const stop = items.find((item) => item.chosen) ?? items[0];
  const roomy = items.length <= 120;
  const cell = (item) =>
    h(
      "a",
      {
        href: item.href,
        title: item.label,
        "aria-label": item.label,
        "aria-current": item.chosen ? "true" : null,
        "data-tone": item.tone,
        tabindex: item === stop ? 0 : -1,
        style: { "--fill": item.fill == null ? null : `${100 * item.fill}%` },
      },
      roomy && item.text,
    );
  return h(
    ".cells",
    { class: roomy && "roomy", role: "group", "aria-label": name, onkeydown: move },
    items.map(cell),
  );
}
