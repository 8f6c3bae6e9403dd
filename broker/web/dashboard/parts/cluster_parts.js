// A cluster's health and load, and the buttons that drain and resume it.

import { path, post } from "../core/api.js";
import { h } from "../core/dom.js";
import { ago, bytes, number, plural, sentence } from "../core/format.js";
import { link } from "../core/route.js";
import { chosenTenant, mayOperate, session } from "../core/session.js";
import { act, ask, notify, reasonField } from "./dialogs.js";
import { badge, callout, empty, jobCounts, meter } from "./widgets.js";

const SCHEDULERS = { slurm: "Slurm", pbs: "PBS", torque: "Torque", sge: "Grid Engine", host: "no scheduler" };

export function schedulerName({ scheduler }) {
  return SCHEDULERS[scheduler] ?? scheduler;
}

export function health(info) {
  return [badge(info.health), info.drain && badge("held", "drained")];
}

export function problems(info) {
  const login = h("p", "An operator can run ", h("code", `hpc-broker login ${info.cluster}`), ".");
  const title = info.health === "login_needed" ? "It wants a login" : "It cannot be used";
  const { drain } = info;
  return [
    info.cause &&
      callout("failed", title, h("p", sentence(info.cause)), info.health === "login_needed" && login),
    drain &&
      callout(
        "held",
        `Drained ${ago(drain.since)}`,
        h("p", drain.reason ?? "No new jobs are submitted here."),
      ),
    info.warning && callout("queued", "Warning", h("p", sentence(info.warning))),
    !info.cause &&
      info.listing_error &&
      callout("queued", "The last listing failed", h("p", sentence(info.listing_error))),
  ];
}

export function load({ totals }) {
  if (!totals) return h("p.muted", "Its nodes have not been listed yet.");
  const resource = (name, field, format) => {
    const [all, used, free] = ["", "used_", "free_"].map((prefix) => totals[prefix + field]);
    const parts = [
      ["used", used],
      ["unavailable", all - used - free],
    ];
    return all > 0 && meter(name, `${format(used)} of ${format(all)}`, parts, all);
  };
  return [
    resource("CPUs", "cpus", number),
    resource("Memory", "memory_bytes", bytes),
    resource("GPUs", "gpus", number),
  ];
}

export function pools({ pools = [] }) {
  const one = ({
    name,
    used_cpus = 0,
    free_cpus = 0,
    running_allocations = 0,
    queued_allocations = 0,
    ...pool
  }) => [
    meter(
      `Pool ${name}`,
      `${number(used_cpus)} of ${number(used_cpus + free_cpus)} CPUs`,
      [["running", used_cpus]],
      used_cpus + free_cpus,
    ),
    h(
      "p.note",
      `${plural(pool.running_jobs ?? 0, "job")} running and ${number(pool.waiting_jobs ?? 0)} waiting. `,
      `Allocations: ${running_allocations} running and ${queued_allocations} queued, `,
      `of at most ${pool.max_allocations}.`,
    ),
    pool.problem && callout("queued", `Pool ${name} has a problem`, h("p", sentence(pool.problem))),
  ];
  return pools.map((pool) => h(".pool", { key: pool.name }, one(pool)));
}

function operate(cluster, action, body) {
  return post(
    path`/clusters/${cluster}/${action}`,
    session.identity.operator ? undefined : chosenTenant(),
    body,
  );
}

async function drain(cluster) {
  const body = [
    h("p", "No more jobs are submitted to it. Those that it has are still followed."),
    reasonField("Maintenance until 14:00"),
    h(
      "label.check",
      h("input", { type: "checkbox", name: "move" }),
      "Move waiting jobs that named no cluster elsewhere",
    ),
  ];
  const answer = await ask(`Drain ${cluster}?`, body, { confirm: "Drain the cluster", danger: true });
  if (!answer) return;
  await operate(cluster, "drain", { reason: answer.reason.trim() || undefined, move: Boolean(answer.move) });
  notify(`${cluster} is drained.`);
}

async function resume(cluster) {
  await operate(cluster, "resume");
  notify(`${cluster} takes jobs again.`);
}

export function drainButton(live, { cluster, drain: drained }) {
  const onclick = () => act(live, () => (drained ? resume(cluster) : drain(cluster)));
  return mayOperate() && h("button", { onclick }, drained ? "Resume" : "Drain");
}

/** `more` gives what else a cluster's card is to have. */
export function clusterCards(clusters, more) {
  const one = (info) =>
    h(
      "section.card.cluster",
      { key: info.cluster, "aria-label": info.cluster },
      h(
        "header",
        h(
          "h2",
          h("a", { href: link(["clusters", info.cluster]) }, info.cluster),
          h("small", schedulerName(info)),
        ),
        health(info),
      ),
      problems(info),
      load(info),
      pools(info),
      jobCounts(info.jobs, { cluster: info.cluster }),
      more?.(info),
    );
  if (!clusters.length) return h(".card", empty("No clusters", "The settings give this tenant no cluster."));
  return h(".cards", clusters.map(one));
}
