// What a tenant has used of its budget.

import { h } from "../core/dom.js";
import { moment, number, percent } from "../core/format.js";
import { meter } from "./widgets.js";

export function budgetMeters(budget) {
  const one = (name, { limit, used = 0, reserved = 0 }) => {
    const share = limit ? (used + reserved) / limit : null;
    const taken = `${number(used)} used and ${number(reserved)} reserved`;
    const text = `${taken} of ${number(limit)} (${percent(share)})`;
    const tone = share >= 1 ? "failed" : "used";
    return meter(
      name,
      text,
      [
        [tone, used],
        ["queued", reserved],
      ],
      Math.max(limit, used + reserved),
    );
  };
  return [
    budget.core_hours && one("Core-hours", budget.core_hours),
    budget.gpu_hours && one("GPU-hours", budget.gpu_hours),
    h("p.note", `The budget is per ${budget.per}, and starts again on ${moment(budget.until)}.`),
  ];
}
