// A job's output, followed as it is written.

import { get } from "../../core/api.js";
import { h } from "../../core/dom.js";
import { bytes } from "../../core/format.js";
import { go } from "../../core/route.js";
import { UNSTARTED } from "../../core/states.js";
import { card, choice, empty, loaded, select } from "../../parts/widgets.js";

const LINES = 2000;
const MOST_CHARACTERS = 400_000;
const STREAMS = [
  ["stdout", "stdout"],
  ["stderr", "stderr"],
];
const scrolledUp = new WeakSet();

/** Drop a terminal's colour codes, and keep only the last state of a progress bar that redraws its line. */
export function readable(text) {
  const lastState = (line) => line.split("\r").findLast(Boolean) ?? "";
  return text
    .replace(/\x1b\[[0-9;?]{0,32}[A-Za-z]/g, "")
    .split("\n")
    .map(lastState)
    .join("\n");
}

export function logSource(address, fields) {
  const read = (position, signal) => get(`${address}/logs`, { ...fields, ...position }, signal);

  async function load(signal, { log }) {
    let piece = log && (await read({ offset: log.next_offset }, signal));
    // A new attempt has a file of its own. And a reader who has fallen far behind wants the end of the file.
    const continues = piece?.offset === log?.next_offset && piece?.attempt === log?.attempt;
    if (!piece || !continues || piece.size < log.size || piece.size - piece.next_offset > MOST_CHARACTERS) {
      [log, piece] = [undefined, await read({ lines: LINES }, signal)];
    }
    const whole = (log?.text ?? "") + piece.text;
    const cut = (log ? log.cut : piece.offset > 0) || whole.length > MOST_CHARACTERS;
    const text = whole.slice(-MOST_CHARACTERS);
    return { ...piece, text, cut, shown: readable(text) };
  }

  // Each read of a log is a command on the cluster, so there is none while it could not bring anything.
  function when({ status, log }) {
    const run = status && (status.task ?? (status.job.tasks ? null : status.job));
    return Boolean(run) && !log?.end && (!log || !UNSTARTED.includes(run.state));
  }

  return { load, when, every: 2000 };
}

function pane(log, run) {
  if (!log.text) {
    const hint = UNSTARTED.includes(run.state) ? "It appears here once the job has started." : null;
    return empty(log.end ? "Nothing was written here" : "No output yet", hint);
  }
  const onscroll = ({ target }) => {
    const atEnd = target.scrollHeight - target.scrollTop - target.clientHeight < 8;
    scrolledUp[atEnd ? "delete" : "add"](target);
  };
  const after = (element) => scrolledUp.has(element) || (element.scrollTop = element.scrollHeight);
  const command = `hpc-broker logs ${run.job_id}${run.index == null ? "" : ` --index ${run.index}`}`;
  return [
    h("pre.log", { tabindex: 0, "aria-label": "The job's output", onscroll, after }, log.shown),
    log.cut &&
      h("p.note", `This is the end of ${bytes(log.size)}. `, h("code", command), " prints all of it."),
  ];
}

export function logCard(live, run, query) {
  const attempts = (run.attempts ?? []).map(({ attempt }) => [String(attempt), `Attempt ${attempt}`]);
  const tools = [
    run.state === "running" && !live.data.log?.end && h("span.muted", "following"),
    attempts.length > 1 &&
      select("Attempt", [["", "Latest attempt"], ...attempts], query.get("attempt"), (attempt) =>
        go({ attempt }),
      ),
    choice("Stream", "stream", STREAMS, query.get("stream") ?? "stdout"),
  ];
  return card(
    "Log",
    tools,
    loaded(live, "log", (log) => pane(log, run)),
  );
}
