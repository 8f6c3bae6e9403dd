// One job, or with `index` in the URL, one task of an array.

import { get, path } from "../../core/api.js";
import { h } from "../../core/dom.js";
import { here, link } from "../../core/route.js";
import { mayControl } from "../../core/session.js";
import { isFinal, UNSTARTED } from "../../core/states.js";
import { jobButtons } from "../../parts/job_actions.js";
import { badge, heading } from "../../parts/widgets.js";
import { detailsCard, outputsCard, requestCard, resultCard } from "./details.js";
import { graphCard } from "./graph.js";
import { logCard, logSource } from "./log.js";
import { tasksCard } from "./tasks.js";
import { attemptsCard, timelineCard } from "./timeline.js";
import { usageCard } from "./usage.js";
import { why } from "./why.js";

function view(live, query) {
  const { job, task } = live.data.status;
  const run = task ?? job;
  const title = task
    ? [h("a", { href: here({ index: null, attempt: null }) }, job.name), ` · task ${task.index}`]
    : job.name;
  const cancelling = run.cancel_requested && !isFinal(run.state);
  return [
    heading(
      [
        h("a.crumb", { href: link(["jobs"]) }, "Jobs"),
        h("span", title),
        badge(run.state),
        cancelling && badge("cancelled", "cancelling"),
      ],
      mayControl() && h(".actions", jobButtons(live, run)),
    ),
    why(run, live.data.explanation),
    h(
      ".split",
      h(
        ".pile",
        job.tasks && tasksCard(live, job, query),
        (task || !job.tasks) && logCard(live, run, query),
        graphCard(live.data.graph, job),
        attemptsCard(run),
        outputsCard(job),
        resultCard(run),
        requestCard(live),
      ),
      h(".pile", timelineCard(live), usageCard(run), detailsCard(run)),
    ),
  ];
}

export function job({ path: [, tenant, job_id], query }) {
  const index = query.get("index");
  const ask = (route, fields) => (signal) => get(route, { tenant, ...fields }, signal);
  const address = path`/jobs/${job_id}`;
  const found = ({ status }) => Boolean(status);

  async function status(signal) {
    const [job, task] = await Promise.all([ask(address)(signal), index && ask(address, { index })(signal)]);
    return { job, task };
  }

  return {
    title: job_id,
    events: { tenant, job_ids: job_id },
    wayOut: h("a.button", { href: link(["jobs"]) }, "All jobs"),
    sources: {
      status: { load: status, pause: 500, every: 5000 },
      timeline: { load: ask("/dashboard/timeline", { job_id, index }), when: found, pause: 500 },
      request: { load: ask(address, { request: true }), when: found, pause: Infinity, every: Infinity },
      graph: { load: ask("/dashboard/graph", { job_id }), when: found, every: 5000 },
      explanation: {
        load: ask(`${address}/explain`),
        when: ({ status }) => UNSTARTED.includes(status?.job.state),
        pause: 2000,
      },
      tasks: {
        load: ask("/dashboard/tasks", { job_id, start: query.get("start"), state: query.get("state") }),
        when: ({ status }) => Boolean(status?.job.tasks),
      },
      log: logSource(address, { tenant, index, stream: query.get("stream"), attempt: query.get("attempt") }),
    },
    view: (live) => view(live, query),
  };
}
