// Prints what the official parser makes of an AsyncAPI file: its findings, and the operations that it read.
import { Parser, fromFile } from "@asyncapi/parser";

const { document, diagnostics } = await fromFile(new Parser(), process.argv[2]).parse();
const names = (messages) => messages?.all().map((message) => message.name());

console.log(
  JSON.stringify({
    findings: diagnostics.map(({ code, message, path }) => ({ code, message, path: path.join("/") })),
    operations: document?.operations().all().map((operation) => ({
      action: operation.action(),
      messages: names(operation.messages()),
      replies: names(operation.reply()?.messages()),
    })),
  }),
);
