// The twin of agent.py, on the TypeScript package.

import { writeSync } from "node:fs";
import { connect } from "node:net";
import { createInterface } from "node:readline";
import { setTimeout as pause } from "node:timers/promises";
import { pathToFileURL } from "node:url";

const brief = JSON.parse(process.argv[2]);
const ow = await import(pathToFileURL(brief.package));
const { url, credential, lease } = brief;
const app = new ow.App(brief.app, { url, credential, lease });

const say = (subject, word) => writeSync(1, `${JSON.stringify([subject, word])}\n`);
const freeze = () => process.kill(process.pid, "SIGSTOP");
const providersTime = () => Date.now() / 1000 - brief.clockOffset;

async function post(verb, request, landsBy = null) {
  const line = `${JSON.stringify({ request, pid: process.pid, lands_by: landsBy })}\n`;
  const socket = connect({ host: "127.0.0.1", port: brief.port, signal: ow.current().signal });
  socket.write(`POST /${verb} HTTP/1.0\r\nContent-Length: ${line.length}\r\n\r\n${line}`);
  let reply = "";
  for await (const chunk of socket) reply += chunk;
  if (!reply) throw new Error("the connection was closed");
  return JSON.parse(reply.split("\r\n\r\n")[1]);
}

function finding([status, receipt]) {
  if (status === "done") return receipt;
  if (status === "absent") return ow.ABSENT;
  if (status === "partial") return ow.PARTIAL;
  throw new Error(`the provider answered: ${status}`);
}

async function send(contract, name, order, undoes, declined) {
  const landsBy = contract.settlesIn ? providersTime() + brief.landsWithin : null;
  const { effectId, number } = ow.current();
  say(`started ${effectId}#${number}`, true);
  const answer = await post("send", [name, effectId, order, undoes, declined], landsBy);
  const [status, receipt] = answer;
  if (status === "declined") throw new ow.Refused(status, { stored: "dedupesFor" in contract });
  if (status === "busy" || status === "barred") throw new ow.NotSent(status);
  if (status === "done") say(`got ${name}:${order}`, receipt);
  return finding(answer);
}

const does = {};
for (const [kind, contract] of Object.entries(brief.contracts)) {
  const optionsOf = (name) => {
    const hook = brief.hooks[kind];
    const ask = async () => finding(await post(hook, [name, ow.current().effectId, ""]));
    return hook ? { ...contract, [hook]: ask } : { ...contract };
  };
  const tool = (step, key) => {
    const name = `${kind}.${step}`;
    const options = { ...optionsOf(name), key };
    if (step in brief.undos) {
      const undo = `${kind}.${brief.undos[step]}`;
      const call = (receipt, { order }) => send(contract, undo, order, receipt, false);
      options.undo = { ...optionsOf(undo), name: undo, call };
    }
    const act = ({ order, declined }) => send(contract, name, order, null, declined);
    does[name] = app.tool(name, options, act);
    return does[name];
  };
  const [reserve, pack, charge, email] = brief.steps.map((step) => tool(step, "order"));
  tool(brief.unkeyed);

  const book = async ({ order, declined }) => {
    const receipts = [
      await reserve({ order, declined: false }),
      await pack({ order, declined: false }),
    ];
    await app.sleep(brief.pause);
    receipts.push(await charge({ order, declined: declined === "charge" }));
    await email.onCommit({ order, declined: declined === "email" });
    return receipts;
  };
  does[`${kind}.book`] = app.workflow(`${kind}.book`, { key: "order" }, book);
}

// An order has arrived once the package has parsed it.
let ambush = null;
const parse = JSON.parse;
JSON.parse = (...given) => {
  const parsed = parse(...given);
  const isAimedAt = (one) => one.hook === "send" && one.name.startsWith(`${ambush}.`);
  const order = ambush && parsed?.messages?.find(isAimedAt);
  if (order) {
    ambush = null;
    say("freezing", `${order.current.effect_id}#${order.current.number}`);
    freeze();
    if (!brief.guarded) delete order.start_within;
  }
  return parsed;
};

createInterface({ input: process.stdin })
  .on("line", (word) => {
    if (word === "now") freeze();
    else ambush = word;
  })
  .on("close", () => process.exit(1));

async function ask({ id: order, kind, workflow, steps, declined }, again) {
  const book = does[workflow];
  if (!book) return [await does[`${kind}.${steps[0]}`]({ order, declined: Boolean(declined) })];
  return again ? app.result(await book.start({ order, declined })) : book({ order, declined });
}

async function take(order) {
  if (!brief.successor) await pause(order.at * 1000);
  for (let again = brief.successor; ; again = true) {
    try {
      return say(order.id, await ask(order, again));
    } catch (error) {
      if (error instanceof ow.Aborted || error instanceof ow.Refused) {
        return say(order.id, "refused");
      }
      if (!(error instanceof ow.Held || error instanceof ow.Unavailable)) throw error;
    }
    await pause(brief.retryAfter * 1000);
  }
}

const serving = app.serve();
await app.holds();
say("ready", true);
await Promise.all([serving, ...brief.work.map(take)]);
