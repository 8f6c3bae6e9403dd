// The audit trail: who sent each control request, and what came of it.

import { get } from "../core/api.js";
import { h } from "../core/dom.js";
import { clock, plural } from "../core/format.js";
import { jobLink, link } from "../core/route.js";
import { chosenTenant } from "../core/session.js";
import { badge, empty, heading, pager, table } from "../parts/widgets.js";

const PAGE = 50;

function subject({ tenant, request }) {
  const { type, action, job_id, cluster, request_id, cursor, ...rest } = request;
  const details = Object.keys(rest).length > 0 && JSON.stringify(rest).slice(0, 500);
  return [
    job_id && h("a", { href: jobLink({ tenant, job_id }), "data-row": true }, job_id),
    cluster && h("a", { href: link(["clusters", cluster]), "data-row": true }, cluster),
    details && h("small", { title: details }, details),
  ];
}

function result({ code, message, jobs }) {
  if (code) return [badge("failed", "refused"), h("small", { title: message }, message)];
  return [badge("completed", "accepted"), jobs != null && h("small", plural(jobs, "job"))];
}

const COLUMNS = [
  ["Time", (entry) => clock(entry.time), "where"],
  [
    "Who",
    (entry) => [
      entry.user ?? "–",
      h("small", [entry.operator && "operator", entry.via].filter(Boolean).join(", ")),
    ],
    "where",
  ],
  ["Tenant", ({ tenant }) => (tenant === "_" ? "all" : tenant), "optional"],
  ["Request", ({ request }) => [request.type, request.action].filter(Boolean).join(" ")],
  ["About", subject, "name"],
  ["Result", result, "state"],
];

export function audit(route) {
  const fields = { tenant: chosenTenant(), cursor: route.query.get("cursor"), limit: PAGE };
  const trail = ({ entries, next_cursor }) =>
    entries.length
      ? [table(COLUMNS, entries), pager(route, next_cursor, plural(entries.length, "request"))]
      : empty(
          "Nothing yet",
          "Each cancel, hold, drain and other control request is listed here, with who sent it.",
        );
  return {
    title: "Audit trail",
    sources: { page: { load: (signal) => get("/audit", fields, signal), every: 5000 } },
    view: (live) => [heading("Audit trail"), h(".card.flush", trail(live.data.page))],
  };
}
