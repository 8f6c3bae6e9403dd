// What is known of a job, what it was asked to do, and what it left.

import { path, url } from "../../core/api.js";
import { h } from "../../core/dom.js";
import { bytes, moment, plural, sentence } from "../../core/format.js";
import { jobLink, link } from "../../core/route.js";
import { isFinal } from "../../core/states.js";
import { card, facts, loaded, table } from "../../parts/widgets.js";

const FILES_SHOWN = 200;
const CHARACTERS_SHOWN = 50_000;

function code(label, text) {
  const rest = text.length > CHARACTERS_SHOWN && h("p.note", "Only the beginning is shown.");
  return [
    h("pre.code", { key: label, tabindex: 0, "aria-label": label }, text.slice(0, CHARACTERS_SHOWN)),
    rest,
  ];
}

export function detailsCard(run) {
  const { tenant, cluster, record = {} } = run;
  const other = (job_id) => job_id && h("a", { href: jobLink({ tenant, job_id }) }, job_id);
  const literal = (text) => text && h("code", text);
  const label = (pair) => h("a.label", { href: link(["jobs"], { label: pair.join("=") }) }, pair.join("="));
  const labels = Object.entries(run.labels);
  const pairs = [
    ["Id", literal(run.job_id)],
    ["Tenant", tenant],
    ["Cluster", cluster && h("a", { href: link(["clusters", cluster]) }, cluster)],
    ["Chosen because", run.placement],
    ["Pool", run.pool],
    ["Native id", literal(run.native_id)],
    ["Native state", !run.tasks && !isFinal(run.state) && record.native_state],
    ["Queue", record.queue],
    ["Account", record.account],
    ["QOS", record.qos],
    ["Nodes", !run.tasks && record.nodes],
    ["Accepted", moment(run.accepted_at)],
    ["Exit code", run.exit_code],
    ["Rerun of", other(run.rerun_of)],
    ["Rerun as", other(run.rerun_as)],
    ["Directory", literal(run.workdir)],
    ["Labels", labels.length > 0 && h(".wrap", labels.map(label))],
  ];
  return card("Details", null, facts(pairs));
}

// A request can be megabytes long, so it is turned into text only once.
const requestTexts = new WeakMap();

export function requestCard(live) {
  const view = ({ request }) => {
    const { script, ...fields } = request;
    if (!requestTexts.has(request)) requestTexts.set(request, JSON.stringify(fields, null, 2));
    const hidden =
      fields.env && h("p.note", "The values of variables are not shown, since they often hold secrets.");
    return [code("Script", script), code("Fields", requestTexts.get(request)), hidden];
  };
  return card("Request", null, loaded(live, "request", view));
}

export function resultCard({ result, result_error }) {
  if (result_error) return card("Result", null, h("p", sentence(result_error)));
  return result !== undefined && card("Result", null, code("Result", JSON.stringify(result, null, 2)));
}

export function outputsCard({ tenant, job_id, outputs }) {
  if (!outputs) return null;
  const address = (file) => url(path`/jobs/${job_id}/outputs/${file.path}`, { tenant });
  const columns = [
    [
      "File",
      (file) => (file.path ? h("a", { href: address(file), download: true }, file.path) : file.key),
      "text",
    ],
    ["Stored as", (file) => h("code", `${file.store}:${file.key}`), "optional text"],
    ["Size", (file) => bytes(file.size), "figure"],
  ];
  const notes = [
    outputs.error && sentence(outputs.error),
    ...(outputs.unmatched ?? []).map((glob) => `No file matched ${glob}.`),
    ...(outputs.skipped ?? []).map((reason) => `Skipped: ${reason}`),
    outputs.count > FILES_SHOWN &&
      `These are the first ${FILES_SHOWN}. “hpc-broker fetch ${job_id}” downloads all of them.`,
  ];
  return card(
    "Outputs",
    h("span.muted", `${plural(outputs.count, "file")}, ${bytes(outputs.size)}`),
    outputs.files.length > 0 && table(columns, outputs.files.slice(0, FILES_SHOWN)),
    notes.map((note) => note && h("p.note", note)),
  );
}
