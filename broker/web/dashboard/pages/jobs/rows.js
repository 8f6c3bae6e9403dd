// The table of jobs.

import { h } from "../../core/dom.js";
import { duration, secondsBetween, words } from "../../core/format.js";
import { jobLink } from "../../core/route.js";
import { chosenTenant, mayControl } from "../../core/session.js";
import { inOrder, isFinal } from "../../core/states.js";
import { badge, bar, since, table } from "../../parts/widgets.js";
import { labelChip } from "./filters.js";

const LABELS_SHOWN = 3;

export function keyOf(job) {
  return `${job.tenant}/${job.job_id}`;
}

/** How long a job has run. This is null for an array, whose record describes only one of its tasks. */
export function runTime({ state, record, usage, tasks }) {
  if (tasks) return null;
  if (usage?.elapsed_seconds != null) return duration(usage.elapsed_seconds);
  const known = record?.started_at && (isFinal(state) ? record.ended_at : state === "running");
  return known
    ? duration(secondsBetween(record.started_at, isFinal(state) ? record.ended_at : undefined))
    : null;
}

function name(job) {
  const link = h("a", { href: jobLink(job), "data-row": true, title: job.name }, job.name ?? job.job_id);
  return [link, job.name !== job.job_id && h("small", job.job_id)];
}

function detail(job) {
  if (job.tasks) return bar(inOrder(job.tasks));
  if (job.cancel_requested && !isFinal(job.state)) return h("small", "cancelling");
  const reason = job.reason === "exit_code" ? `exit code ${job.exit_code}` : job.reason && words(job.reason);
  const text = reason ?? job.message ?? (job.state === "queued" && job.record?.pending_reason);
  return text && h("small", { title: job.message ?? text }, text);
}

function labels(query, job) {
  const all = Object.entries(job.labels);
  const rest = all.length - LABELS_SHOWN;
  return [
    all.slice(0, LABELS_SHOWN).map(([key, value]) => labelChip(query, key, value)),
    rest > 0 && `+${rest}`,
  ];
}

/** `selected` is the set of the ticked jobs' keys, which the boxes change. */
export function jobTable(query, jobs, selected) {
  const box = (label, keys) => {
    const ticked = keys.filter((key) => selected.has(key)).length;
    const onchange = ({ target }) =>
      keys.forEach((key) => (target.checked ? selected.add(key) : selected.delete(key)));
    const state = { checked: ticked === keys.length, indeterminate: ticked > 0 && ticked < keys.length };
    return h("input", { type: "checkbox", "aria-label": label, onchange, ...state });
  };
  const columns = [
    mayControl() && [
      box("Select this page", jobs.map(keyOf)),
      (job) => box(`Select ${job.job_id}`, [keyOf(job)]),
      "tick",
    ],
    ["Job", name, "name"],
    ["State", (job) => [badge(job.state), detail(job)], "state"],
    !chosenTenant() && ["Tenant", (job) => job.tenant, "optional"],
    ["Cluster", (job) => [job.cluster ?? "–", job.native_id && h("small", job.native_id)], "optional where"],
    ["Labels", (job) => labels(query, job), "optional labels"],
    ["Ran for", (job) => runTime(job) ?? "–", "optional figure"],
    ["Accepted", (job) => since(job.accepted_at), "figure"],
  ];
  return table(columns, jobs, keyOf);
}
