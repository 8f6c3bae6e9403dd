// The first page: jobs by state over time, what needs attention, and each cluster's health and load.

import { get } from "../core/api.js";
import { h } from "../core/dom.js";
import { number, sentence, sum } from "../core/format.js";
import { jobLink, link } from "../core/route.js";
import { chosenTenant, session } from "../core/session.js";
import { FINAL, UNFINISHED } from "../core/states.js";
import { chart } from "../parts/chart.js";
import { clusterCards } from "../parts/cluster_parts.js";
import { icon } from "../parts/icons.js";
import { card, choice, empty, heading, loaded } from "../parts/widgets.js";

const PERIODS = [
  [1, "1h"],
  [6, "6h"],
  [24, "24h"],
  [168, "7d"],
  [720, "30d"],
];
const times = new Intl.DateTimeFormat(undefined, { timeStyle: "short" });
const days = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });
const spans = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

function tiles(activity, period) {
  const tile = (name, tone, states, note, query) => {
    const counts = states.map((state) =>
      activity?.ended[state] ? sum(activity.ended[state]) : activity?.current[state],
    );
    const href = link(["jobs"], { state: states, ...query });
    return h(
      "a.tile",
      { href, "data-tone": tone },
      h("span", name),
      h("b", number(activity && sum(counts))),
      h("small", note),
    );
  };
  const ended = [`in the last ${period}`, { ended: activity?.start }];
  return h(
    ".tiles",
    tile("Running", "running", ["running", "suspended", "collecting"], "now"),
    tile("Queued", "queued", ["queued"], "in a scheduler"),
    tile("Waiting", "held", ["accepted", "waiting", "staging", "held"], "in the broker, or held"),
    tile("Completed", "completed", ["completed"], ...ended),
    tile("Failed", "failed", ["failed", "rejected", "lost"], ...ended),
  );
}

function activityChart({ start, interval_seconds, ended, unfinished }, hours) {
  const series = [
    ...FINAL.map((state) => ({ name: state, tone: state, values: ended[state] })),
    { name: "unfinished", tone: "running", values: unfinished, line: true },
  ].filter(({ values }) => sum(values));
  if (!series.length) return empty("No jobs in this period", "Choose a longer one, or submit a job.");
  const columns = unfinished.map((_, position) => {
    const from = Date.parse(start) + 1000 * interval_seconds * position;
    return {
      label: (hours > 24 ? days : times).format(from),
      caption: spans.formatRange(from, from + 1000 * interval_seconds),
    };
  });
  return chart("Jobs over time", columns, series, { whole: true });
}

function addressOf(problem) {
  if (problem.job_id) return jobLink(problem);
  if (problem.cluster) return link(["clusters", problem.cluster]);
  return problem.tenant
    ? link(["tenants"])
    : link(["jobs"], { state: problem.kind === "lost" ? "lost" : UNFINISHED });
}

function problemList({ problems }) {
  const item = (problem) =>
    h(
      "a",
      { href: addressOf(problem), "data-tone": problem.severity === "error" ? "failed" : "queued" },
      icon("alert"),
      h("div", h("strong", problem.title), problem.detail && h("p", sentence(problem.detail))),
    );
  if (!problems.length)
    return empty("Nothing needs attention", "No cluster, job or budget has a problem.", "check");
  return h(".problems", problems.map(item));
}

export function overview(route) {
  const tenant = chosenTenant();
  const [hours, period] = PERIODS.find(([hours]) => hours === Number(route.query.get("hours"))) ?? PERIODS[2];
  return {
    title: "Overview",
    events: { tenant, tasks: false, operators: session.identity.operator },
    sources: {
      clusters: { load: (signal) => get("/clusters", { tenant }, signal), pause: 2000, every: 5000 },
      activity: {
        load: (signal) => get("/dashboard/activity", { tenant, hours }, signal),
        pause: 2000,
        every: 30_000,
      },
      attention: {
        load: (signal) => get("/dashboard/attention", { tenant }, signal),
        pause: 3000,
        every: 10_000,
      },
    },
    view: (live) => [
      heading("Overview", choice("Period", "hours", PERIODS, hours)),
      tiles(live.data.activity, period),
      h(
        ".split",
        card(
          "Jobs over time",
          null,
          loaded(live, "activity", (activity) => activityChart(activity, hours)),
        ),
        card("Needs attention", null, loaded(live, "attention", problemList)),
      ),
      clusterCards(live.data.clusters.clusters),
    ],
  };
}
