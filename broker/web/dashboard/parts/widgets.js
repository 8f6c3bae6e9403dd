// Small pieces that many pages use. The colour of a piece comes from its `data-tone`.

import { h } from "../core/dom.js";
import { ago, moment, number, sentence, sum, words } from "../core/format.js";
import { here, link } from "../core/route.js";
import { inOrder } from "../core/states.js";
import { icon } from "./icons.js";

export function heading(title, ...rest) {
  return h("header.heading", h("h1", title), rest);
}

export function card(title, tools, ...body) {
  return h("section.card", { key: title, "aria-label": title }, h("header", h("h2", title), tools), body);
}

export function badge(state, text = words(state)) {
  return h("span.badge", { "data-tone": state }, text);
}

/** A badge for each state that has jobs. It leads to the list of those jobs, narrowed by `filter`. */
export function jobCounts(jobs, filter) {
  const count = ([state, count]) =>
    h(
      "a",
      { key: state, href: link(["jobs"], { ...filter, state }) },
      badge(state, `${number(count)} ${state}`),
    );
  const counts = inOrder(jobs);
  return h("p.wrap", counts.length ? counts.map(count) : h("span.muted", "No unfinished jobs"));
}

export function callout(tone, title, ...body) {
  return h(".callout", { key: title, "data-tone": tone }, icon("alert"), h("div", h("strong", title), body));
}

export function empty(title, hint, iconName = "empty") {
  return h(".empty", icon(iconName), h("strong", title), hint && h("p", hint));
}

export function loading(lines = 3) {
  const bars = Array.from({ length: lines }, () => h("span"));
  return h(".loading", { role: "status", "aria-label": "Loading" }, bars);
}

export function failure(error, wayOut) {
  const title = error.code === "not_found" ? "Not found" : "This could not be loaded";
  return h(
    ".empty",
    { role: "alert" },
    icon("alert"),
    h("strong", title),
    h("p", sentence(error.message)),
    wayOut,
  );
}

/** The view of one of a page's sources, or else what stands in its place. */
export function loaded(live, name, view) {
  const error = live.errors[name];
  if (!(name in live.data)) return error ? failure(error) : loading();
  const outdated = error && live.status !== "disconnected";
  return [
    outdated && h("p.note", { role: "alert" }, `Not current: ${error.message}.`),
    view(live.data[name]),
  ];
}

export function since(time) {
  return h("time", { datetime: time, title: moment(time) }, ago(time));
}

/** Pairs of a name and a value. Those without a value are left out. */
export function facts(pairs) {
  const known = pairs.filter(([, value]) => value != null && value !== false && value !== "");
  return h(
    "dl.facts",
    known.map(([name, value]) => h("div", { key: name }, h("dt", name), h("dd", value))),
  );
}

/** A bar of which each part, a pair of a tone and an amount, fills its share of `total`. */
export function bar(parts, total = sum(parts.map(([, amount]) => amount))) {
  const filled = parts.filter(([, amount]) => amount > 0);
  const label = filled.map(([tone, amount]) => `${words(tone)} ${number(amount)}`).join(", ");
  const piece = ([tone, amount]) =>
    h("span", { key: tone, "data-tone": tone, style: { width: `${(100 * amount) / (total || amount)}%` } });
  return h(".bar", { "aria-hidden": true, title: label }, filled.map(piece));
}

export function meter(name, text, parts, total) {
  return h(".meter", { key: name }, h("span", name), h("span.muted", text), parts && bar(parts, total));
}

/** Links that set one parameter of the URL. `options` are pairs of a value and its name. */
export function choice(label, parameter, options, chosen) {
  const option = ([value, name]) =>
    h("a", { href: here({ [parameter]: value }), "aria-current": String(value) === String(chosen) }, name);
  return h(".choice", { role: "group", "aria-label": label }, options.map(option));
}

export function select(label, options, chosen, onchange) {
  const option = ([value, name]) =>
    h("option", { key: value, value, selected: value === (chosen ?? "") }, name);
  const changed = (event) => onchange(event.target.value || null);
  return h("select", { key: label, "aria-label": label, onchange: changed }, options.map(option));
}

/** Each column is its name, a function that gives a row's cell, and any classes. False ones are left out. */
export function table(columns, rows, keyOf) {
  const shown = columns.filter(Boolean);
  const head = shown.map(([name, , classes]) => h("th", { scope: "col", class: classes }, name));
  const line = (row) =>
    h(
      "tr",
      { key: keyOf?.(row) },
      shown.map(([, cell, classes]) => h("td", { class: classes }, cell(row))),
    );
  return h(".scroller", h("table", h("thead", h("tr", head)), h("tbody", rows.map(line))));
}

/** Links to the first and the next page of a list whose position is the URL's `cursor`. */
export function pager(route, nextCursor, summary) {
  return h(
    "footer.pager",
    h("span.muted", summary),
    route.query.has("cursor") && h("a.button", { key: "newest", href: here({ cursor: null }) }, "Newest"),
    nextCursor && h("a.button", { key: "older", href: here({ cursor: nextCursor }) }, "Older"),
  );
}
