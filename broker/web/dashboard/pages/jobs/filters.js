// The filters of the list of jobs: reading them from the URL, and the controls that change them.

import { get } from "../../core/api.js";
import { h } from "../../core/dom.js";
import { moment, number } from "../../core/format.js";
import { go, here, link } from "../../core/route.js";
import { STATES } from "../../core/states.js";
import { select } from "../../parts/widgets.js";

const PERIODS = [
  ["", "Any time"],
  ["1", "Last hour"],
  ["24", "Last 24 hours"],
  ["168", "Last 7 days"],
];
const PARAMETERS = ["q", "state", "cluster", "label", "hours", "ended"];

export function isFiltered(query) {
  return PARAMETERS.some((name) => query.has(name));
}

function asLabel(text) {
  const [, key, value] = text.match(/^([^=]*)=?(.*)$/s);
  return [key.trim(), value.trim()];
}

/** Returns the `filter` of a `list`, and whether a search had `more` matches than a filter can hold. */
export async function readFilter(query, tenant, signal) {
  const text = query.get("q") ?? "";
  const isLabel = /^[^=]+=/.test(text);
  const hours = Number(query.get("hours"));
  const matches = text && !isLabel ? await get("/dashboard/search", { tenant, text }, signal) : {};
  const filter = {
    states: query.getAll("state"),
    cluster: query.get("cluster") ?? undefined,
    labels: Object.fromEntries([...query.getAll("label"), ...(isLabel ? [text] : [])].map(asLabel)),
    job_ids: matches.job_ids,
    since: hours > 0 ? new Date(Date.now() - hours * 3600_000).toJSON() : undefined,
    ended_since: query.get("ended") ?? undefined,
  };
  return { filter, more: matches.more };
}

function changed(changes) {
  return here({ ...changes, cursor: null });
}

function toggled(query, name, value) {
  const values = query.getAll(name);
  return changed({
    [name]: values.includes(value) ? values.filter((one) => one !== value) : [...values, value],
  });
}

export function labelChip(query, key, value) {
  const text = `${key}=${value}`;
  return h("a.label", { key, href: toggled(query, "label", text), title: text, tabindex: -1 }, text);
}

/** `counts` are by state, under the other filters. A state without jobs shows if it is chosen or usual. */
export function stateChips(query, counts = {}) {
  const chosen = query.getAll("state");
  const usual = ["queued", "running", "completed", "failed"];
  const chip = (state) =>
    h(
      "a.chip",
      {
        key: state,
        href: toggled(query, "state", state),
        "data-tone": state,
        "aria-current": chosen.includes(state),
      },
      state,
      counts[state] > 0 && h("b", number(counts[state])),
    );
  const shown = STATES.filter((state) => counts[state] || chosen.includes(state) || usual.includes(state));
  return h(".wrap", { role: "group", "aria-label": "States" }, shown.map(chip));
}

export function otherFilters(query, clusters = []) {
  const names = new Set([...clusters.map((info) => info.cluster), ...query.getAll("cluster")]);
  const options = [["", "All clusters"], ...[...names].map((name) => [name, name])];
  const removable = (text, href) =>
    h("a.label.removable", { key: text, href, title: `Remove ${text}` }, text);
  return h(
    ".wrap.others",
    query.getAll("label").map((text) => removable(text, toggled(query, "label", text))),
    Date.parse(query.get("ended")) > 0 &&
      removable(`ended since ${moment(query.get("ended"))}`, changed({ ended: null })),
    select("Cluster", options, query.get("cluster"), (cluster) => go({ cluster, cursor: null })),
    select("Accepted", PERIODS, query.get("hours"), (hours) => go({ hours, cursor: null })),
    isFiltered(query) && h("a.button.plain", { href: link(["jobs"]) }, "Clear"),
  );
}
