// One cluster: its load, its queues, and a map of its nodes.

import { ApiError, get, path } from "../core/api.js";
import { h } from "../core/dom.js";
import { bytes, duration, number, words } from "../core/format.js";
import { go, here, link } from "../core/route.js";
import { chosenTenant } from "../core/session.js";
import { cells } from "../parts/cells.js";
import { drainButton, health, load, pools, problems, schedulerName } from "../parts/cluster_parts.js";
import {
  badge,
  card,
  empty,
  facts,
  heading,
  jobCounts,
  loaded,
  select,
  since,
  table,
} from "../parts/widgets.js";

const NODES_SHOWN = 3000;

function queueTable(queues) {
  const limit = (value, format) => (value == null ? "–" : format(value));
  const columns = [
    [
      "Queue",
      (queue) => [
        queue.name,
        queue.default && h("small", "default"),
        queue.routes_to && h("small", `routes to ${queue.routes_to.join(", ")}`),
      ],
      "where",
    ],
    ["State", (queue) => (queue.allowed === false ? badge("offline", "no access") : badge(queue.state))],
    ["Nodes", (queue) => number(queue.nodes), "figure"],
    ["Running", (queue) => number(queue.running), "figure"],
    ["Pending", (queue) => number(queue.pending), "figure"],
    ["Time limit", (queue) => limit(queue.max_walltime_seconds, duration), "optional figure"],
    ["Most CPUs", (queue) => number(queue.max_cpus), "optional figure"],
    ["Most memory", (queue) => limit(queue.max_memory_bytes, bytes), "optional figure"],
  ];
  return queues.length ? table(columns, queues) : empty("No queues are known");
}

function nodeFacts(node) {
  const used = (all, free, format) =>
    all > 0 && (free == null ? format(all) : `${format(all - free)} of ${format(all)} in use`);
  return facts([
    ["State", badge(node.state)],
    ["Native state", node.native_state],
    ["Note", node.note],
    ["CPUs", used(node.cpus, node.free_cpus, number)],
    ["Memory", used(node.memory_bytes, node.free_memory_bytes, bytes)],
    ["GPUs", used(node.gpus, node.free_gpus, number)],
    ["GPU model", node.gpu_model],
    ["Load", node.load],
    ["Jobs", node.jobs],
    ["Features", node.features?.join(", ")],
    ["Queues", node.queues?.join(", ")],
  ]);
}

function nodeMap({ nodes, age_seconds }, query) {
  const [queue, state] = [query.get("queue"), query.get("state")];
  const inQueue = nodes.filter((node) => !queue || node.queues?.includes(queue));
  const shown = inQueue.filter((node) => !state || node.state === state);
  const chip = ([name, some]) =>
    h(
      "a.chip",
      {
        key: name,
        href: here({ state: name === state ? null : name }),
        "data-tone": name,
        "aria-current": name === state,
      },
      words(name),
      h("b", number(some.length)),
    );
  const prefix = here({ node: null });
  const cell = (node) => ({
    href: `${prefix}${prefix.includes("?") ? "&" : "?"}node=${encodeURIComponent(node.name)}`,
    tone: node.state,
    label: `${node.name}: ${words(node.state)}`,
    text: node.name,
    chosen: node.name === query.get("node"),
    fill: { free: 0, partly_used: 1 - node.free_cpus / node.cpus || 0.5 }[node.state],
  });
  const states = Map.groupBy(inQueue, (node) => node.state);
  if (state && !states.has(state)) states.set(state, []);
  return [
    h(".wrap", [...states].sort().map(chip)),
    shown.length
      ? h(".nodes", cells("Nodes", shown.slice(0, NODES_SHOWN).map(cell)))
      : empty("No such nodes"),
    shown.length > NODES_SHOWN &&
      h("p.note", `These are the first ${number(NODES_SHOWN)}. Choose a queue or a state to see others.`),
    h("p.note", `The nodes were listed ${duration(age_seconds)} ago.`),
  ];
}

function view(live, query) {
  const { info, nodes } = live.data;
  const queues = info.queues ?? [];
  const node = nodes?.nodes.find((one) => one.name === query.get("node"));
  const options = [["", "All queues"], ...queues.map(({ name }) => [name, name])];
  const about = facts([
    ["Scheduler", schedulerName(info)],
    ["Health changed", info.since && since(info.since)],
    ...Object.entries(info.labels ?? {}),
  ]);
  return [
    heading(
      [h("a.crumb", { href: link(["clusters"]) }, "Clusters"), h("span", info.cluster), health(info)],
      drainButton(live, info),
    ),
    problems(info),
    h(
      ".split",
      h(
        ".pile",
        card(
          "Nodes",
          select("Queue", options, query.get("queue"), (queue) => go({ queue })),
          loaded(live, "nodes", (found) => nodeMap(found, query)),
        ),
        card("Queues", h("span.muted", "with the jobs of all users"), queueTable(queues)),
      ),
      h(
        ".pile",
        node && card(`Node ${node.name}`, null, nodeFacts(node)),
        card("Load", null, load(info), pools(info), jobCounts(info.jobs, { cluster: info.cluster }), about),
      ),
    ),
  ];
}

export function cluster({ path: [, name], query }) {
  const tenant = chosenTenant();

  async function info(signal) {
    const found = (await get("/clusters", { tenant }, signal)).clusters.find((one) => one.cluster === name);
    if (!found) throw new ApiError("not_found", `there is no cluster ${name}`);
    return found;
  }

  return {
    title: name,
    events: { tenant, tasks: false, cluster: name },
    wayOut: h("a.button", { href: link(["clusters"]) }, "All clusters"),
    sources: {
      info: { load: info, pause: 2000, every: 5000 },
      nodes: {
        load: (signal) => get(path`/clusters/${name}/nodes`, { tenant }, signal),
        pause: 5000,
        every: 10_000,
      },
    },
    view: (live) => view(live, query),
  };
}
