// Saves each of a tenant's events in a folder, once. RabbitMQ keeps those that come while it is away.
//
//     node subscriber.js FOLDER [--name NAME]
//
// Copies that run under one name share its queue. RabbitMQ's address comes from HPC_BROKER_AMQP_URL.
import { existsSync, mkdirSync, renameSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { parseArgs } from "node:util";
import amqp from "amqplib";

const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: {
    name: { type: "string", default: "archive" },
    tenant: { type: "string", default: "default" },
    namespace: { type: "string", default: "hpc" },
  },
});
if (positionals.length !== 1) {
  console.error("usage: node subscriber.js FOLDER [--name NAME]");
  process.exit(1);
}
const [folder] = positionals;
const { name, tenant, namespace } = values;
mkdirSync(folder, { recursive: true });

function handle(message) {
  // An event can come more than once, and `ce-id` is the same each time.
  const path = join(folder, `${encodeURIComponent(message.properties.headers["ce-id"])}.json`);
  if (existsSync(path)) return;
  // The file appears whole or not at all.
  writeFileSync(`${path}.part`, message.content, { flush: true });
  renameSync(`${path}.part`, path);
  const event = JSON.parse(message.content);
  console.log([event.type, event.job_id, event.state].filter(Boolean).join(" "));
}

// Runs again after each reconnection.
async function setup(connection) {
  const channel = await connection.createChannel();
  await channel.prefetch(100);
  const { queue } = await channel.assertQueue(`${namespace}.${tenant}.${name}`, {
    durable: true,
    // By default RabbitMQ 4 discards a message after 20 redeliveries, and each crash here is one.
    arguments: { "x-queue-type": "quorum", "x-delivery-limit": 100_000 },
  });
  await channel.bindQueue(queue, `${namespace}.events`, `${tenant}.#`);
  await channel.consume(queue, (message) => {
    if (message === null) throw new Error(`the queue ${queue} was deleted`);
    handle(message);
    channel.ack(message); // only now, so that a crash loses nothing
  });
  console.error(`listening on ${queue}`);
}

// The variable may list several nodes, and amqplib takes one.
const [url] = (process.env.HPC_BROKER_AMQP_URL ?? "amqp://guest:guest@localhost/").split(/\s*,\s*(?=amqps?:)/);
const connection = await amqp.connect(url, { recovery: { setup } });
connection.on("error", (error) => console.error(`reconnecting: ${error.message}`));
