// Each tenant's unfinished jobs and budget, and the buttons that pause and resume it.

import { get, path, post } from "../core/api.js";
import { h } from "../core/dom.js";
import { ago } from "../core/format.js";
import { chosenTenant, mayOperate } from "../core/session.js";
import { budgetMeters } from "../parts/budgets.js";
import { act, ask, notify, reasonField } from "../parts/dialogs.js";
import { callout, card, heading, jobCounts } from "../parts/widgets.js";

async function pause(tenant) {
  const body = [
    h("p", "No more of its jobs are submitted. Those that a cluster has are still followed."),
    reasonField(),
  ];
  const answer = await ask(`Pause ${tenant}?`, body, { confirm: "Pause the tenant", danger: true });
  if (!answer) return;
  await post(path`/tenants/${tenant}/pause`, undefined, { reason: answer.reason.trim() || undefined });
  notify(`${tenant} is paused.`);
}

async function resume(tenant) {
  await post(path`/tenants/${tenant}/resume`);
  notify(`The jobs of ${tenant} are submitted again.`);
}

function tenantCard(live, { tenant, jobs, pause: paused, budget }) {
  const onclick = () => act(live, () => (paused ? resume(tenant) : pause(tenant)));
  return card(
    tenant,
    mayOperate() && h("button", { onclick }, paused ? "Resume" : "Pause"),
    paused &&
      callout(
        "held",
        `Paused ${ago(paused.since)}`,
        h("p", paused.reason ?? "None of its jobs are submitted."),
      ),
    jobCounts(jobs, { tenant }),
    budget ? budgetMeters(budget) : h("p.note", "It has no budget."),
  );
}

export function tenants() {
  const tenant = chosenTenant();
  return {
    title: "Tenants",
    events: { tenant, tasks: false },
    sources: { all: { load: (signal) => get("/tenants", { tenant }, signal), pause: 2000 } },
    view: (live) => [
      heading("Tenants"),
      h(
        ".cards",
        live.data.all.tenants.map((one) => tenantCard(live, one)),
      ),
    ],
  };
}
