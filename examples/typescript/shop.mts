import { App, current, Refused } from "onceward";

const app = new App("shop");

const charge = app.tool(
  "charge",
  { key: "order", dedupesFor: 86400 },
  async (args: { order: string; cents: number }) => {
    const { effectId, signal } = current();
    const reply = await fetch(`${process.env.PROVIDER_URL}/charges`, {
      method: "POST",
      headers: { "Idempotency-Key": effectId },
      body: JSON.stringify(args),
      signal,
    });
    if (reply.status === 402) throw new Refused("card declined", { stored: true });
    if (!reply.ok) throw new Error(`The provider answered ${reply.status}.`);
    return (await reply.json()) as { id: string };
  },
);

const { id } = await charge({ order: "7", cents: 900 });
console.log(id);
