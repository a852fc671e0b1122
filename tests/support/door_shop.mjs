// The twin of door_shop.py.

import { randomUUID } from "node:crypto";
import { createInterface } from "node:readline";
import { pathToFileURL } from "node:url";

const [built, name, port] = process.argv.slice(2);
const ow = await import(pathToFileURL(built));
const app = new ow.App(name, { lease: 2 });
const NEWER = process.env.NEWER;

async function post(action, order) {
  const { effectId, signal } = ow.current();
  return await send(`${action}/${order}/${effectId}`, signal);
}

async function send(path, signal) {
  const reply = await fetch(`http://127.0.0.1:${port}/${path}`, { method: "POST", signal });
  if ([410, 412].includes(reply.status)) throw new ow.Refused(`HTTP ${reply.status}`);
  return reply.status === 404 ? ow.ABSENT : await reply.json();
}

const posting = (action) => async ({ order }) => await post(action, order);
const keyed = { key: "order", timeout: 3 };

const refund = async (result, { order }) => await post("undo-charge", `${order}-${result.receipt}`);
const undo = { call: refund, dedupesFor: 600 };
const charge = app.tool("charge", { ...keyed, dedupesFor: 600, undo }, posting("charge"));
const lookup = posting("find-reserve");
const reserve = app.tool("reserve", { ...keyed, settlesIn: 0.1, lookup }, posting("reserve"));
const ship = app.tool("ship", { ...keyed, void: posting("void-ship") }, posting("ship"));
const mail = app.tool("mail", { ...keyed, wait: 0.5, returns: false }, async ({ order }) => {
  await post("mail", order);
});
const tip = app.tool("tip", { wait: 0.5, timeout: 3 }, posting("tip"));
const pay = app.tool(
  "pay",
  { key: "order", wait: 0.5, approval: ({ cents }) => cents > 100 },
  async ({ order, cents }) => await post("pay", `${order}-${cents}`),
);
const invoice = app.tool("invoice", { key: "order", tenant: "shop" }, async ({ order }) => {
  return await post("invoice", `${order}-${ow.current().tenant}`);
});
const after = (action) => ({ call: (_, { order }) => post(action, order), idempotent: true });
const lapsing = { expiresIn: 600, confirm: after("confirm"), cancel: after("cancel") };
const seat = app.tool("seat", { key: "order", dedupesFor: 600, ...lapsing }, posting("ticket"));
const buy = app.tool("buy", { key: "order", quote: async ({ cents }) => cents * 2 }, posting("buy"));
const resource = ({ order }) => order;
const look = app.tool("look", { readOnly: true, resource }, posting("look"));
const write = app.tool("write", { resource }, posting("write"));
const bundle = app.tool("bundle", { key: "order", dedupesFor: 600 }, async ({ order }) => {
  await tip({ order });
  return await post("charge", order);
});

class SoldOut extends Error {}

const newId = app.step("new_id", async () => {
  await send("step/id/none");
  return randomUUID().replaceAll("-", "");
});
const stock = app.step("stock", { errors: { SoldOut } }, async () => {
  await send("step/stock/none");
  throw new SoldOut("none is left");
});

const byOrder = { key: "order" };
const book = app.workflow("book", byOrder, async ({ order, then }) => {
  const receipt = await charge({ order });
  await mail.onCommit({ order });
  await reserve({ order });
  if (then === "refuse") throw new SoldOut("none is left");
  if (then === "bug" && !NEWER) return receipt.missing.field;
  return receipt;
});

const wait = app.workflow("wait", byOrder, async ({ order, timeout = 600 }) => {
  const id = await newId();
  try {
    await stock({ order });
  } catch (error) {
    if (!(error instanceof SoldOut)) throw error;
    await charge({ order: `${order}-${NEWER ? "newer" : "older"}` });
  }
  let said = "nothing";
  try {
    said = await app.receive("go", { timeout });
  } catch (error) {
    if (!(error instanceof ow.TimeoutError)) throw error;
  }
  await app.sleep(0.05);
  await tip({ order: id });
  return said;
});

const fan = app.workflow("fan", byOrder, async ({ order }) => {
  async function branch(name) {
    await charge({ order: name });
    await tip({ order: `${name}-${await newId()}` });
  }
  await Promise.all([..."abc"].map((letter) => branch(order + letter)));
  await app.receive("go");
});

const thank = app.workflow("thank", byOrder, async (args) => (await tip(args)).receipt.number);

const race = app.workflow("race", byOrder, async ({ order }) => {
  async function add(by) {
    await look({ order });
    await write({ order, by });
  }
  await Promise.all([add("a"), add("b")]);
});

function within(staged, { budget }) {
  if (staged.reduce((sum, item) => sum + (item.quote ?? 0), 0) > budget) return "over the budget";
}
const trip = app.workflow("trip", { ...byOrder, checks: { within } }, async ({ order }) => {
  await seat({ order });
  return await buy.onCommit({ order, cents: 50 });
});

const firstTry = app.workflow("first_try", byOrder, async ({ order }) => {
  await charge({ order });
  await mail.onCommit({ order });
  throw new SoldOut("none is left");
});
const fall_back = app.workflow("fall_back", byOrder, async ({ order }) => {
  try {
    await firstTry({ order });
  } catch (error) {
    if (!(error instanceof SoldOut || error instanceof ow.Aborted)) throw error;
    return await ship({ order });
  }
});

const consult = app.workflow("consult", byOrder, async ({ order }) => {
  const reply = await app.ask(`${name}-desk`, { order });
  await app.send(`${name}-desk`, { order: `${order}-sent` }, { key: order });
  return reply;
});

app.inbox(`${name}-desk`, async (message) => {
  await book.start({ order: message.payload.order });
  return { from: message.producer };
});

const does = {
  ...{ charge, reserve, ship, mail, tip, pay, invoice, bundle },
  ...{ book, wait, fan, thank, race, trip, fall_back, consult },
  turn: ({ id, order, suspend }) =>
    app.begin(id, async (block) => {
      await charge({ order });
      await mail.onCommit({ order });
      if (suspend) block.suspend();
    }),
  status: async ({ id }) => (await app.status(id)).state,
  holds: async ({ tenant }) => {
    const holds = await (tenant ? ow.tenant(tenant, () => app.holds()) : app.holds());
    return holds.map((hold) => ({ kind: hold.kind, id: hold.effectId }));
  },
  start: ({ workflow, ...args }) => does[workflow].start(args),
  retry: ({ workflow, ...args }) => does[workflow].retry(args),
  as_tenant: ({ tenant, tool, ...args }) => ow.tenant(tenant, () => does[tool](args)),
  signal: ({ id, payload }) => app.signal(id, "go", payload),
  result: ({ id }) => app.result(id),
  ask: ({ order }) => app.ask(`${name}-desk`, { order }, { key: order }),
};

async function serve(number, what, args) {
  let outcome;
  try {
    outcome = { value: (await does[what](args)) ?? null };
  } catch (error) {
    const residue = (error.residue ?? []).map((item) => item.tool);
    outcome = { error: error.name, message: error.message, residue };
  }
  console.log(JSON.stringify({ number, ...outcome }));
}

const serving = app.serve();
await app.holds();
console.log("{}");
for await (const line of createInterface({ input: process.stdin })) serve(...JSON.parse(line));
await app.close();
await serving;
