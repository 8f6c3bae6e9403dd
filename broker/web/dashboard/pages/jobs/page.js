// The live list of jobs, with its filters and the actions on many jobs.

import { get, post } from "../../core/api.js";
import { h } from "../../core/dom.js";
import { number, plural, sum } from "../../core/format.js";
import { link } from "../../core/route.js";
import { chosenTenant, mayControl } from "../../core/session.js";
import { bulkButtons } from "../../parts/job_actions.js";
import { empty, heading, pager } from "../../parts/widgets.js";
import { isFiltered, otherFilters, readFilter, stateChips } from "./filters.js";
import { jobTable, keyOf } from "./rows.js";

const PAGE = 50;

export function jobs(route) {
  const { query } = route;
  const tenant = chosenTenant();
  const selected = new Set();
  const list = (fields, signal) => post("/requests", tenant, { type: "list", ...fields }, signal);

  async function load(signal, { page }) {
    if (!selected.size) {
      const { filter, more } = await readFilter(query, tenant, signal);
      const reply = await list({ ...filter, limit: PAGE, cursor: query.get("cursor") ?? undefined }, signal);
      if (!selected.size) return { ...reply, filter, more };
    }
    // While some are ticked, the rows stay in their places, and only what they show is brought up to date.
    const reply = await list({ job_ids: page.jobs.map((job) => job.job_id), limit: 1000 }, signal);
    const current = new Map(reply.jobs.map((job) => [keyOf(job), job]));
    return { ...page, jobs: page.jobs.map((job) => current.get(keyOf(job)) ?? job) };
  }

  function actions(live, { jobs, filter, more }) {
    const ticked = Map.groupBy(
      jobs.filter((job) => selected.has(keyOf(job))),
      (job) => job.tenant,
    );
    const targets = selected.size
      ? [...ticked].map(([tenant, own]) => ({ tenant, filter: { job_ids: own.map((job) => job.job_id) } }))
      : [{ tenant, filter }];
    const subject = selected.size ? `${number(selected.size)} selected` : "All that match";
    // Nobody is likely to mean an action on all jobs, or on an arbitrary part of a search's matches.
    const offered = selected.size || (isFiltered(query) && jobs.length && !more);
    return (
      Boolean(offered) &&
      h(
        ".actions",
        { class: selected.size > 0 && "floating", role: "group", "aria-label": "Bulk actions" },
        h("span.muted", subject),
        bulkButtons(live, targets, () => selected.clear()),
      )
    );
  }

  function nothing() {
    if (isFiltered(query) || query.has("cursor"))
      return empty("No job matches", "Remove a filter, or search for something else.");
    return empty("No jobs yet", [
      "They appear here as they arrive. Try ",
      h("code", "echo hostname | hpc-broker submit -"),
      ".",
    ]);
  }

  function view(live) {
    const { page, count, clusters } = live.data;
    const states = page.filter.states;
    const total =
      count && (states.length ? sum(states.map((state) => count.states?.[state])) : count.matched);
    const summary =
      total > page.jobs.length
        ? `${page.jobs.length} of ${plural(total, "job")}`
        : plural(page.jobs.length, "job");
    return [
      heading("Jobs", mayControl() && actions(live, page)),
      h(".filters", stateChips(query, count?.states), otherFilters(query, clusters?.clusters)),
      page.more &&
        h(
          "p.note",
          "Over 1,000 jobs match this search, and only some of them are shown. Type more to narrow it.",
        ),
      h(
        ".card.flush.jobs",
        page.jobs.length
          ? [jobTable(query, page.jobs, selected), pager(route, page.next_cursor, summary)]
          : nothing(),
      ),
    ];
  }

  const count = (signal, { page }) =>
    post("/count", tenant, { filter: { ...page.filter, states: [] } }, signal);
  return {
    title: "Jobs",
    events: { tenant, tasks: false },
    wayOut: h("a.button", { href: link(["jobs"]) }, "Clear the filters"),
    sources: {
      page: { load, pause: 750, every: 5000 },
      count: { load: count, when: ({ page }) => Boolean(page), pause: 2000, every: 60_000 },
      clusters: { load: (signal) => get("/clusters", { tenant }, signal), pause: Infinity, every: 300_000 },
    },
    view,
  };
}
