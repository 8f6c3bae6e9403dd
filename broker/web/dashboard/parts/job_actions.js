// Cancel, hold, release and rerun, for one job or for many. The broker decides whether each is allowed.

import { path, post } from "../core/api.js";
import { h } from "../core/dom.js";
import { number, plural, sentence, sum } from "../core/format.js";
import { jobLink } from "../core/route.js";
import { FINAL, inOrder, UNFINISHED, UNSTARTED } from "../core/states.js";
import { act, ask, notify } from "./dialogs.js";
import { badge } from "./widgets.js";

// `offered` only decides which buttons a job's page has.
const ACTIONS = {
  hold: { name: "Hold", offered: UNSTARTED.filter((state) => state !== "held") },
  release: { name: "Release", offered: ["held", "waiting"] },
  rerun: {
    name: "Rerun",
    offered: FINAL.filter((state) => state !== "completed"),
    warning:
      "A rerun makes a new job from the same request, and from each job that was cancelled because of it.",
  },
  cancel: {
    name: "Cancel",
    offered: UNFINISHED,
    warning: "A running script is killed. This cannot be undone.",
  },
};

async function onOne(action, job) {
  const { name, warning } = ACTIONS[action];
  const task = action === "cancel" && job.index != null;
  const subject = task ? `task ${job.index} of ${job.job_id}` : job.job_id;
  const force = h(
    "label.check",
    h("input", { type: "checkbox", name: "force", required: true }),
    "It is lost, and I have made sure that it is not still running.",
  );
  const options = { confirm: `${name} the ${task ? "task" : "job"}`, danger: action === "cancel" };
  const answer = warning
    ? await ask(`${name} ${subject}?`, [h("p", warning), job.state === "lost" && force], options)
    : {};
  if (!answer) return;
  const body = { indexes: task ? [job.index] : undefined, force: answer.force ? true : undefined };
  const reply = await post(path`/jobs/${job.job_id}/${action}`, job.tenant, body);
  const made = reply.jobs?.find((one) => one.rerun_of === job.job_id);
  if (made) location.hash = jobLink(made);
  notify(
    action === "rerun"
      ? `The rerun made ${plural(reply.matched, "job")}.`
      : `Sent the ${action} for ${subject}.`,
  );
}

/** The buttons for a job's status, or for a task's. */
export function jobButtons(live, job) {
  const offered = ([action, { offered }]) =>
    offered.includes(job.state) &&
    (job.index == null || action === "cancel") &&
    !(action === "rerun" && job.rerun_as);
  return Object.entries(ACTIONS)
    .filter(offered)
    .map(([action]) => button(action, () => act(live, () => onOne(action, job))));
}

async function confirmed(action, counts) {
  const { name, warning } = ACTIONS[action];
  const total = sum(counts.map((count) => count.matched));
  if (!total)
    return ask(`Nothing to ${action}`, h("p", `None of these jobs is in a state that allows a ${action}.`));
  const byState = {};
  for (const [state, count] of counts.flatMap((one) => inOrder(one.states)))
    byState[state] = (byState[state] ?? 0) + count;
  const states = h(
    "p.wrap",
    inOrder(byState).map(([state, count]) => badge(state, `${number(count)} ${state}`)),
  );
  const what = `${name} ${plural(total, "job")}`;
  return ask(`${what}?`, [states, warning && h("p", warning)], {
    confirm: what,
    danger: action === "cancel",
  });
}

async function onMany(action, targets) {
  const counts = await Promise.all(
    targets.map(({ tenant, filter }) => post("/count", tenant, { action, filter })),
  );
  if (!(await confirmed(action, counts))) return false;
  let done = 0;
  const refusals = [];
  for (const [position, { tenant, filter }] of targets.entries()) {
    // `until` leaves out the jobs that have arrived since they were counted.
    const request = { action, filter: { ...filter, until: counts[position].until } };
    do {
      const over = notify(`Sending the ${action}: ${number(done)} so far. Keep this tab open.`, {
        tone: "running",
        lasting: true,
      });
      const reply = await post("/bulk", tenant, request).finally(over);
      done += reply.done;
      refusals.push(...(reply.refusals ?? []));
      request.cursor = reply.next_cursor;
    } while (request.cursor);
  }
  notify(`Sent the ${action} for ${plural(done, "job")}.`);
  const refused = refusals.slice(0, 5).map((one) => h("p", `${one.job_id}: ${sentence(one.message)}`));
  if (refused.length) notify([h("strong", "Some were refused."), refused], { tone: "failed", lasting: true });
  return true;
}

/** Each of `targets` is a `tenant` and a `filter`. `finished` is called after each action. */
export function bulkButtons(live, targets, finished) {
  const run = (action) => act(live, async () => (await onMany(action, targets)) && finished());
  return Object.keys(ACTIONS).map((action) => button(action, () => run(action)));
}

function button(action, onclick) {
  return h("button", { key: action, class: action === "cancel" && "risky", onclick }, ACTIONS[action].name);
}
