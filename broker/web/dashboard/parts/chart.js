// A chart of stacked columns, with an optional line. Its legend shows the figures of the column in question.

import { h } from "../core/dom.js";
import { compact, number, sum } from "../core/format.js";

const TICKS = 4;
const X_LABELS = 6;
// These are kept by the chart's name, so that they outlast a change of the page's filters.
const pointedAt = new Map();
const hidden = new Set();

/** Returns the smallest round step for which `TICKS` steps reach `highest`. */
function stepFor(highest, whole) {
  const least = Math.max((highest || 1) / TICKS, whole ? 1 : 0);
  const power = 10 ** Math.floor(Math.log10(least));
  return [1, 1.5, 2, 3, 5, 10]
    .map((factor) => factor * power)
    .find((step) => step >= least && !(whole && step % 1));
}

function legend(name, all, position, caption) {
  const entry = (series) => {
    const key = `${name} ${series.name}`;
    const overall = series.line ? series.values.at(-1) : sum(series.values);
    const toggle = () => hidden.delete(key) || hidden.add(key);
    return h(
      "button.plain",
      {
        key,
        "data-tone": series.tone,
        "aria-pressed": !hidden.has(key),
        onclick: toggle,
        title: "Show or hide",
      },
      h(series.line ? "i.line" : "i"),
      h("span", series.name),
      h("b", number(position == null ? overall : series.values[position])),
    );
  };
  return h(
    ".legend",
    { "aria-live": position == null ? "off" : "polite" },
    all.map(entry),
    h("span.caption", caption),
  );
}

function line({ values, tone }, top) {
  const points = values.map((value, position) => `${position + 0.5},${100 - (100 * value) / top}`).join(" ");
  const frame = { viewBox: `0 0 ${values.length} 100`, preserveAspectRatio: "none", "data-tone": tone };
  return h("svg", frame, h("polyline", { points }));
}

/**
 * Each of `series` has a `name`, a `tone` and `values`, and `line` if it is not to be stacked. Each of
 * `columns` has a `label` for the axis, and a `caption`. `whole` says that the values are counts.
 */
export function chart(name, columns, series, { whole = false } = {}) {
  const shown = series.filter((one) => !hidden.has(`${name} ${one.name}`));
  const [lines, stacked] = [shown.filter((one) => one.line), shown.filter((one) => !one.line)];
  const heights = columns.map((_, position) => sum(stacked.map((one) => one.values[position])));
  const step = stepFor(Math.max(...heights, ...lines.flatMap((one) => one.values)), whole);
  const top = step * TICKS;
  const position = pointedAt.get(name) < columns.length ? pointedAt.get(name) : undefined;
  const spacing = Math.ceil(columns.length / X_LABELS);

  const piece = ({ name, tone, values }, at) =>
    values[at] > 0 &&
    h("span", { key: name, "data-tone": tone, style: { height: `${(100 * values[at]) / top}%` } });
  const column = ({ label }, at) =>
    h(
      ".stack",
      { class: at === position && "pointed", onpointerenter: () => pointedAt.set(name, at) },
      stacked.map((one) => piece(one, at)),
      at % spacing === Math.floor(spacing / 2) && h("small", label),
    );
  const move = (event) => {
    const offset = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (offset)
      pointedAt.set(name, ((position ?? (offset < 0 ? 0 : -1)) + offset + columns.length) % columns.length);
  };
  const leave = () => pointedAt.delete(name);
  const ticks = Array.from({ length: TICKS + 1 }, (_, tick) => h("span", compact(top - tick * step)));
  const plot = h(
    ".plot",
    {
      tabindex: 0,
      role: "img",
      "aria-label": `${name}. The arrow keys choose a column.`,
      onkeydown: move,
      onblur: leave,
      onmouseleave: leave,
    },
    columns.map(column),
    lines.map((one) => line(one, top)),
  );
  return h(
    ".chart",
    h(".axis", { "aria-hidden": true }, ticks),
    plot,
    legend(name, series, position, columns[position]?.caption),
  );
}
