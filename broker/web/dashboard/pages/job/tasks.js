// The grid of an array's tasks.

import { h } from "../../core/dom.js";
import { number, plural, sum } from "../../core/format.js";
import { here } from "../../core/route.js";
import { inOrder } from "../../core/states.js";
import { cells } from "../../parts/cells.js";
import { bar, card, empty, loaded } from "../../parts/widgets.js";

function grid({ tasks, next_start }, query) {
  // The address is built once, because there may be a thousand cells.
  const prefix = here({ index: null, attempt: null });
  const cell = ([index, state]) => ({
    href: `${prefix}${prefix.includes("?") ? "&" : "?"}index=${index}`,
    tone: state,
    label: `Task ${index}: ${state}`,
    text: index < 10_000 ? String(index) : null,
    chosen: String(index) === query.get("index"),
  });
  const pages = h(
    "footer.pager",
    h("span.muted", tasks.length > 0 && `Tasks ${tasks[0][0]} to ${tasks.at(-1)[0]}`),
    query.has("start") && h("a.button", { key: "first", href: here({ start: null }) }, "First"),
    next_start != null && h("a.button", { key: "next", href: here({ start: next_start }) }, "Next"),
  );
  return [
    tasks.length ? cells("Tasks", tasks.map(cell)) : empty("No task is in this state"),
    (query.has("start") || next_start != null) && pages,
    !query.has("index") && h("p.note", "Choose a task to see its log and its timeline."),
  ];
}

export function tasksCard(live, job, query) {
  const chosen = query.get("state");
  const chip = (state) => {
    const href = here({ state: state === chosen ? null : state, start: null });
    return h(
      "a.chip",
      { key: state, href, "data-tone": state, "aria-current": state === chosen },
      state,
      h("b", number(job.tasks[state] ?? 0)),
    );
  };
  const states = new Set([...inOrder(job.tasks).map(([state]) => state), ...query.getAll("state")]);
  return card(
    "Tasks",
    h("span.muted", plural(sum(Object.values(job.tasks)), "task")),
    bar(inOrder(job.tasks)),
    h(".wrap", [...states].map(chip)),
    loaded(live, "tasks", (page) => grid(page, query)),
  );
}
