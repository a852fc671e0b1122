// Only compiled. Each line that is expected to fail must fail, or the compiler says so.
import { ABSENT, App, PENDING, SHARED, tenant } from "onceward";

type Same<A, B> = (<T>() => T extends A ? 1 : 2) extends <T>() => T extends B ? 1 : 2 ? true : false;
declare function is<Expected>(): <T>(value: T, ...same: Same<T, Expected> extends true ? [] : [never]) => void;

interface Order {
  order: string;
  cents: number;
  note?: string;
  lines?: readonly { sku: string }[];
}

const app = new App("shop");

const charge = app.tool(
  "charge",
  {
    key: "order",
    tenant: SHARED,
    approval: (args) => args.cents > 5000,
    lookup: async (args) => (args.order ? { id: "1", at: new Date() } : ABSENT),
    undo: { call: (result, args) => result.at.startsWith(args.order), verify: () => true },
  },
  async (args: Order) => (args.cents ? { id: "1", at: new Date() } : PENDING),
);
const charged = await charge({ order: "7", cents: 900 });
is<string>()(charged.id);
is<string>()(charged.at);

const mail = app.tool("mail", { tenant, lookup: () => true }, async (_: { to: string }) => {});
is<null>()(await mail({ to: "ann" }));
is<null>()(await app.tool("ping", { returns: false }, () => new Map())());

class Money {
  toJSON() {
    return { cents: 1 };
  }
}
const prices = await app.step("prices", () => [new Money()])();
is<{ cents: number }[]>()(prices);

const book = app.workflow(
  "book",
  { key: ["order", "cents"], checks: { within: (staged, args) => staged.length < args.cents } },
  async (args: Order) => (await charge(args)).id,
);
is<string>()(await book({ order: "7", cents: 1 }));
is<string>()(await book.startAfter(new Date(), { order: "7", cents: 1 }));
is<number>()(await app.begin("chat", async () => 1 + 1));
is<number>()(await tenant("acme", async () => 1 + 1));
is<string>()((await app.receive<{ text: string }>("reply")).text);
app.inbox<{ cents: number }>("desk", (message) => is<number>()(message.payload.cents));

// @ts-expect-error an argument is missing
await charge({ order: "7" });
// @ts-expect-error it has arguments
await charge();
// @ts-expect-error the key is no argument
app.tool("a", { key: "id" }, (_: Order) => 1);
// @ts-expect-error no such option
app.tool("b", { dedupes_for: 1 }, (_: Order) => 1);
// @ts-expect-error the lookup gives something other than the result
app.tool("c", { lookup: () => "found" }, (_: Order) => 1);
// @ts-expect-error a Date would not come back
app.tool("d", (_: { at: Date }) => 1);
// @ts-expect-error nor would a Map
app.workflow("e", (_: { lines: Map<string, number> }) => 1);
