// Why a job waits, or why it did not complete.

import { h } from "../../core/dom.js";
import { moment, sentence, words } from "../../core/format.js";
import { isFinal, UNSTARTED } from "../../core/states.js";
import { badge, callout } from "../../parts/widgets.js";
import { readable } from "./log.js";

const VERDICTS = { now: "could start it now", later: "can start it later", never: "can never start it" };

function waiting(run, explanation) {
  const message = explanation?.message ?? run.message;
  const verdict = ({ cluster, verdict, reasons }) =>
    h(
      "li",
      badge(verdict, `${cluster} ${VERDICTS[verdict]}`),
      " ",
      reasons.filter((one) => !one.includes(message) && !message.includes(one)).join("; "),
    );
  const expected = run.record?.expected_start;
  const verdicts = explanation?.clusters ?? [];
  const stuck = verdicts.length && verdicts.every((one) => one.verdict === "never");
  return (
    message &&
    callout(
      stuck ? "failed" : run.state,
      "Why it waits",
      h("p", sentence(message)),
      expected && h("p", `The scheduler expects it to start at ${moment(expected)}.`),
      verdicts.length > 0 && h("ul", verdicts.map(verdict)),
    )
  );
}

function ending({ state, reason, exit_code, signal, message, stderr_tail }) {
  const cause =
    { exit_code: `exit code ${exit_code}`, signal: `signal ${signal}` }[reason] ?? (reason && words(reason));
  const title = `${state === "failed" ? "It failed" : `It was ${state}`}${cause ? `: ${cause}` : ""}`;
  const body = [
    message && h("p", sentence(message)),
    stderr_tail && h("pre", { tabindex: 0 }, readable(stderr_tail)),
  ];
  return (cause || message) && callout(state, title, body);
}

export function why(run, explanation) {
  if (UNSTARTED.includes(run.state)) return waiting(run, run.index == null ? explanation : undefined);
  return isFinal(run.state) && run.state !== "completed" && ending(run);
}
