// What finished jobs consumed, by day and by tenant, cluster, account or label, and the tenants' budgets.

import { get } from "../core/api.js";
import { h } from "../core/dom.js";
import { number, percent, sum } from "../core/format.js";
import { go } from "../core/route.js";
import { chosenTenant } from "../core/session.js";
import { budgetMeters } from "../parts/budgets.js";
import { chart } from "../parts/chart.js";
import { bar, card, choice, empty, heading, loaded, table } from "../parts/widgets.js";

const DAY = 86_400_000;
const PERIODS = [
  [7, "7d"],
  [30, "30d"],
  [90, "90d"],
];
const MEASURES = [
  ["core_hours", "Core-hours"],
  ["gpu_hours", "GPU-hours"],
  ["jobs", "Jobs"],
];
const GROUPS = [
  ["tenant", "Tenant"],
  ["cluster", "Cluster"],
  ["account", "Account"],
];
const COLOURS = 7;
const NONE = "(none)";
const ROWS_SHOWN = 100;
const dates = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", timeZone: "UTC" });

/** The groups' values, with the largest group first. Its place decides a group's colour. */
function ranking(daily, { by, measure }) {
  const size = (rows) => sum(rows.map((row) => row[measure]));
  const sizes = [...Map.groupBy(daily, (row) => row.group[by])].map(([value, rows]) => [value, size(rows)]);
  return sizes.sort((a, b) => b[1] - a[1]).map(([value]) => value);
}

function toneOf(rank) {
  return rank >= 0 && rank < COLOURS ? `series-${rank}` : "cancelled";
}

function byDay(daily, ranked, { by, measure, title, days }) {
  const columns = days.map((day) => ({
    label: dates.format(new Date(day)),
    caption: `${dates.format(new Date(day))} (UTC)`,
  }));
  const series = ranked
    .slice(0, COLOURS + 1)
    .map((value, rank) => ({
      name: rank < COLOURS ? (value ?? NONE) : "(others)",
      tone: toneOf(rank),
      values: days.map(() => 0),
    }));
  const ranks = new Map(ranked.slice(0, COLOURS).map((value, rank) => [value, rank]));
  for (const row of daily) {
    const values = series[ranks.get(row.group[by]) ?? COLOURS]?.values;
    if (values && days.includes(row.group.day)) values[days.indexOf(row.group.day)] += row[measure] ?? 0;
  }
  return chart(`${title} by day`, columns, series, { whole: measure === "jobs" });
}

function totals(rows, ranked, { by, measure }) {
  const groups = rows.toSorted((a, b) => (b[measure] ?? 0) - (a[measure] ?? 0));
  const all = sum(groups.map((row) => row[measure]));
  const columns = [
    [by.replace("label:", ""), (row) => row.group[by] ?? NONE, "text"],
    ["Share", (row) => bar([[toneOf(ranked.indexOf(row.group[by])), row[measure]]], all), "optional share"],
    ["Jobs", (row) => number(row.jobs), "figure"],
    ["Core-hours", (row) => number(row.core_hours), "figure"],
    ["GPU-hours", (row) => number(row.gpu_hours), "optional figure"],
    ["CPU efficiency", (row) => percent(row.cpu_efficiency), "optional figure"],
    ["Memory efficiency", (row) => percent(row.memory_efficiency), "optional figure"],
  ];
  const rest =
    groups.length > ROWS_SHOWN &&
    h("p.note", `These are the largest ${ROWS_SHOWN} of ${number(groups.length)}.`);
  return [table(columns, groups.slice(0, ROWS_SHOWN)), rest];
}

function grouping(by) {
  const submitted = (event) => {
    event.preventDefault();
    const key = event.target.elements.label.value.trim();
    go({ by: key ? `label:${key}` : null });
  };
  const value = by.startsWith("label:") ? by.slice("label:".length) : "";
  const input = h("input", {
    name: "label",
    value,
    placeholder: "or a label's key ↵",
    "aria-label": "Group by a label's key",
  });
  return h(
    ".wrap",
    h("span.muted", "By"),
    choice("Group by", "by", GROUPS, by),
    h("form", { onsubmit: submitted }, input),
  );
}

function budgets(tenants = []) {
  return h(
    ".cards",
    tenants.map(({ tenant, budget }) => budget && card(`Budget of ${tenant}`, null, budgetMeters(budget))),
  );
}

export function usage({ query }) {
  const tenant = chosenTenant();
  const by = query.get("by") ?? (tenant ? "cluster" : "tenant");
  const [length] = PERIODS.find(([days]) => days === Number(query.get("days"))) ?? PERIODS[1];
  const [measure, title] = MEASURES.find(([name]) => name === query.get("measure")) ?? MEASURES[0];
  const days = () =>
    Array.from({ length }, (_, day) => new Date(Date.now() - (length - 1 - day) * DAY).toJSON().slice(0, 10));
  const summed = (...group_by) => ({
    load: (signal) => get("/usage", { tenant, group_by, since: `${days()[0]}T00:00:00Z` }, signal),
    every: 30_000,
  });

  function report(live, { rows }) {
    if (!rows.length)
      return empty(
        "No usage in this period",
        "A job counts here once it has ended and accounting has reported it.",
      );
    const options = { by, measure, title, days: days() };
    const ranked = ranking(rows, options);
    return [byDay(rows, ranked, options), loaded(live, "totals", (all) => totals(all.rows, ranked, options))];
  }

  return {
    title: "Usage",
    sources: {
      tenants: { load: (signal) => get("/tenants", { tenant }, signal) },
      daily: summed("day", by),
      // Efficiencies cannot be added up from those of the days.
      totals: { ...summed(by), when: ({ daily }) => Boolean(daily) },
    },
    view: (live) => [
      heading("Usage", choice("Period", "days", PERIODS, length)),
      h(".filters", grouping(by), choice("Measure", "measure", MEASURES, measure)),
      card(
        `${title} by day`,
        null,
        loaded(live, "daily", (found) => report(live, found)),
      ),
      budgets(live.data.tenants.tenants),
    ],
  };
}
