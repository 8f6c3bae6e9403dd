// Runs a script as a job, waits for its end, and exits with its code.
//
//     node producer.js JOB_ID SCRIPT [--cluster NAME]
//
// Started again with the same id and script, after a lost connection for instance, it waits for the same
// job: nothing runs twice. RabbitMQ's address comes from HPC_BROKER_AMQP_URL.
import { randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";
import { parseArgs } from "node:util";
import amqp from "amqplib";

const FINAL_STATES = ["completed", "failed", "cancelled", "rejected", "lost"];

const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: {
    cluster: { type: "string" },
    tenant: { type: "string", default: "default" },
    namespace: { type: "string", default: "hpc" },
  },
});
if (positionals.length !== 2) fail("usage: node producer.js JOB_ID SCRIPT [--cluster NAME]");
const [jobId, scriptFile] = positionals;
const { cluster, tenant, namespace } = values;
// The variable may list several nodes, and amqplib takes one.
const [url] = (process.env.HPC_BROKER_AMQP_URL ?? "amqp://guest:guest@localhost/").split(/\s*,\s*(?=amqps?:)/);

function fail(message) {
  console.error(`error: ${message}`);
  process.exit(1);
}

let accepted = false;
let ended;

// Takes the reply and the events alike: they have the same fields for a job's state.
function hear(message) {
  if (message === null) fail("the queue was deleted");
  const body = JSON.parse(message.content);
  if (body.type === "error") fail(body.message);
  if (body.type === "job") accepted = true;
  if (FINAL_STATES.includes(body.state)) ended = body;
  // An end counts only after the reply, which may yet say that the id belongs to another job.
  if (accepted && ended) {
    console.log(ended.job_id, ended.state);
    process.exit(ended.state === "completed" ? 0 : ended.exit_code || 1);
  }
}

const connection = await amqp.connect(url);
connection.on("close", () => fail("lost the connection to RabbitMQ"));
connection.on("error", (error) => fail(error.message));
const channel = await connection.createConfirmChannel();
channel.on("error", (error) => fail(error.message));

// Subscribe before submitting. An earlier end then shows in the reply, and a later one comes as an event.
const queue = `${namespace}.${tenant}.replies.${randomUUID()}`;
await channel.assertQueue(queue, { exclusive: true, durable: false });
await channel.bindQueue(queue, `${namespace}.events`, `${tenant}.job.*.*.${jobId}`);
await channel.consume(queue, hear, { noAck: true });

const request = { type: "submit", job_id: jobId, job: { script: readFileSync(scriptFile, "utf8"), cluster } };
channel.publish(`${namespace}.requests`, `${tenant}.submit`, Buffer.from(JSON.stringify(request)), {
  contentType: "application/json",
  persistent: true,
  replyTo: queue,
  userId: decodeURIComponent(new URL(url).username) || "guest",
});
await channel.waitForConfirms();
