// The graph of a job's dependencies, with a column for each generation.

import { h } from "../../core/dom.js";
import { sum } from "../../core/format.js";
import { jobLink } from "../../core/route.js";
import { card } from "../../parts/widgets.js";

const [WIDTH, HEIGHT, ACROSS, DOWN] = [132, 46, 174, 58];
const centred = new WeakSet();

/** Each job goes near the middle of its parents, which keeps most edges from crossing. */
function layOut({ jobs, edges }) {
  const columns = [...Map.groupBy(jobs, (job) => job.level)]
    .sort(([a], [b]) => a - b)
    .map(([, column]) => column);
  const rows = Math.max(...columns.map((column) => column.length));
  const parents = Map.groupBy(edges, (edge) => edge.child);
  const places = new Map();
  for (const [position, column] of columns.entries()) {
    const middle = ({ job_id }) => {
      const heights = (parents.get(job_id) ?? []).map((edge) => places.get(edge.parent)?.y ?? 0);
      return sum(heights) / (heights.length || 1);
    };
    column.sort((a, b) => middle(a) - middle(b) || a.job_id.localeCompare(b.job_id, "en", { numeric: true }));
    const top = (rows - column.length) / 2;
    column.forEach(({ job_id }, row) => places.set(job_id, { x: position * ACROSS, y: (top + row) * DOWN }));
  }
  return { places, width: (columns.length - 1) * ACROSS + WIDTH, height: (rows - 1) * DOWN + HEIGHT };
}

function curve(from, to) {
  const [x1, y1, x2, y2] = [from.x + WIDTH, from.y + HEIGHT / 2, to.x - 2, to.y + HEIGHT / 2];
  return `M${x1} ${y1}C${x1 + 28} ${y1} ${x2 - 28} ${y2} ${x2} ${y2}m-5-4l5 4-5 4`;
}

function showOwn(frame) {
  if (centred.has(frame)) return;
  centred.add(frame);
  const own = frame.querySelector("[aria-current=true]");
  frame.scrollTo(
    own.offsetLeft + (WIDTH - frame.clientWidth) / 2,
    own.offsetTop + (HEIGHT - frame.clientHeight) / 2,
  );
}

export function graphCard(graph, own) {
  if (!graph?.edges.length) return null;
  const { places, width, height } = layOut(graph);
  const edge = ({ parent, child, on }) =>
    h(
      "path",
      { d: curve(places.get(parent), places.get(child)), class: on },
      h("title", `${child} runs once ${parent} has ${on}`),
    );
  const node = ({ job_id, state }) => {
    const { x, y } = places.get(job_id);
    const style = { left: `${x}px`, top: `${y}px`, width: `${WIDTH}px`, height: `${HEIGHT}px` };
    const href = state && jobLink({ tenant: own.tenant, job_id });
    const isOwn = job_id === own.job_id;
    const shown = isOwn ? own.state : state;
    return h(
      "a",
      { key: job_id, href, style, title: job_id, "data-tone": shown, "aria-current": isOwn },
      h("strong", job_id),
      h("small", shown ?? "not submitted"),
    );
  };
  const canvas = h(
    "div",
    { style: { width: `${width}px`, height: `${height}px` } },
    h("svg", { width, height }, graph.edges.map(edge)),
    graph.jobs.map(node),
  );
  return card(
    "Dependencies",
    null,
    h(".graph", { after: showOwn }, canvas),
    graph.edges.some(({ on }) => on !== "completed") &&
      h("p.note", "A dashed line waits for any end, and a red one for a failure."),
    graph.more && h("p.note", "There are more than are shown. Open another job to see the graph around it."),
  );
}
