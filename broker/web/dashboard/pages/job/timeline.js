// The states that a job has been in, and its attempts.

import { h } from "../../core/dom.js";
import { bytes, clock, duration, moment, secondsBetween, words } from "../../core/format.js";
import { here } from "../../core/route.js";
import { isFinal } from "../../core/states.js";
import { badge, card, empty, loaded, table } from "../../parts/widgets.js";
import { runTime } from "../jobs/rows.js";

function steps({ events }) {
  if (!events.length) return empty("Its history is no longer stored");
  const end = isFinal(events.at(-1).state) ? events.at(-1).time : Date.now();
  const whole = secondsBetween(events[0].time, end) || 1;
  const share = (seconds) => `${(100 * Math.max(0, seconds)) / whole}%`;
  const step = (event, position) => {
    const seconds = secondsBetween(event.time, events[position + 1]?.time ?? end);
    const span = { left: share(secondsBetween(events[0].time, event.time)), width: share(seconds) };
    const newAttempt = position > 0 && event.attempt !== events[position - 1].attempt;
    return h(
      "li",
      { key: event.seq, "data-tone": event.state },
      h("strong", event.state, newAttempt && h("small", `attempt ${event.attempt}`)),
      h("time", { datetime: event.time, title: moment(event.time) }, clock(event.time)),
      !isFinal(event.state) && [h(".span", h("i", { style: span })), h("span.took", duration(seconds))],
      (event.message ?? event.reason) && h("p", event.message ?? words(event.reason)),
    );
  };
  return h("ol.timeline", events.map(step));
}

export function timelineCard(live) {
  return card("Timeline", null, loaded(live, "timeline", steps));
}

export function attemptsCard({ attempts = [] }) {
  const asked = ({ resources = {} }) => [resources.memory, resources.walltime].filter(Boolean).join(", ");
  const columns = [
    ["Attempt", ({ attempt }) => h("a", { href: here({ attempt }), title: "Show its log" }, attempt)],
    [
      "State",
      (one) => [badge(one.state), one.reason && h("small", { title: one.message }, words(one.reason))],
      "state",
    ],
    ["Cluster", (one) => [one.cluster, h("small", one.native_id)], "where"],
    ["Asked for", (one) => asked(one) || "–", "optional"],
    [
      "Peak memory",
      ({ usage }) => (usage?.rss_bytes?.peak ? bytes(usage.rss_bytes.peak) : "–"),
      "optional figure",
    ],
    ["Ran for", (one) => runTime(one) ?? "–", "figure"],
  ];
  return attempts.length > 1 && card("Attempts", null, table(columns, attempts));
}
