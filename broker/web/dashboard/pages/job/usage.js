// What a job has used, against what it was given.

import { h } from "../../core/dom.js";
import { bytes, duration, percent, secondsBetween } from "../../core/format.js";
import { card, facts, meter } from "../../parts/widgets.js";

function against(name, used, given, format) {
  if (used == null) return given > 0 && meter(name, `${format(given)} allowed`);
  if (!given) return meter(name, format(used));
  return meter(
    name,
    `${format(used)} of ${format(given)} (${percent(used / given)})`,
    [["used", used]],
    Math.max(used, given),
  );
}

export function usageCard({ state, record = {}, usage: total, tasks, attempts = [] }) {
  // A job's own usage is the sum over its attempts, but its limits are those of the latest.
  const usage = (attempts.length > 1 ? attempts.at(-1).usage : total) ?? {};
  const running = state === "running" && !tasks && record.started_at;
  const elapsed = usage.elapsed_seconds ?? (running ? secondsBetween(record.started_at) : undefined);
  const cpus = usage.allocated_cpus ?? record.cpus;
  // The peak is that of one task, so the limit over several nodes would not be a fair measure of it.
  const memory =
    (usage.allocated_memory_bytes ?? usage.requested_memory_bytes ?? record.memory_bytes) /
    (record.node_count || 1);
  const meters = [
    // An array's time is the sum over its tasks, but the limit is for each of them.
    against(
      tasks ? "Time of all tasks" : "Time",
      elapsed,
      tasks ? undefined : record.walltime_seconds,
      duration,
    ),
    usage.cpu_seconds != null && against("CPU time", usage.cpu_seconds, cpus * elapsed, duration),
    against("Peak memory", usage.rss_bytes?.peak, memory, bytes),
  ].filter(Boolean);
  const size = (measure) => (measure?.peak == null ? null : bytes(measure.peak));
  const rest = facts([
    [tasks ? "CPUs per task" : "CPUs", cpus],
    ["GPUs", usage.allocated_gpus || record.gpus || null],
    ["Read", size(usage.disk_read_bytes)],
    ["Written", size(usage.disk_written_bytes)],
  ]);
  const note =
    usage.cpu_seconds == null &&
    h("p.note", "CPU time and memory are known once accounting has reported the job.");
  return (
    meters.length > 0 &&
    card("Usage", attempts.length > 1 && h("span.muted", "of the latest attempt"), meters, rest, note)
  );
}
