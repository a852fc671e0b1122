"""What becomes of values and errors on their way through the ledger."""


async def test_arguments_that_json_would_change_are_refused_and_nothing_is_sent(node):
    await node.run("""
        const app = new App(NAME);
        const charge = app.tool("charge", { key: "order" }, (args) => post("charges", args));
        const cycle = {};
        cycle.self = cycle;
        const cases = [
          [new Map(), /class Map/], [new Set(), /class Set/], [1n, /bigint/], [NaN, /is NaN/],
          [2 ** 53, /past 2\\^53/], [() => 1, /function/], ["\\ud800", /lone surrogate/],
          [new Date(), /toISOString/], [[undefined], /note.0 is undefined/], [cycle, /itself/],
          ["é".repeat(300_000), /512 KiB/], [Buffer.from("x"), /class Buffer/],
        ];
        for (const [note, why] of cases) {
          const error = await failure(charge({ order: "7", note }));
          assert(error instanceof ow.Invalid);
          assert.match(error.message, why);
        }
        assert.match((await failure(charge({}))).message, /order is undefined/);
        assert.match((await failure(charge("7"))).message, /one plain object/);
        await charge({ order: "7", note: "😀", absent: undefined, ["__proto__"]: 1 });
    """)
    assert node.provider.of("charges") == [{"order": "7", "note": "😀", "__proto__": 1}]


async def test_an_option_is_enforced_or_refused(node):
    await node.run("""
        const app = new App(NAME);
        const send = (args) => post("charges", args);
        assert.throws(() => app.tool("a", { dedupes_for: 1 }, send), /Write dedupesFor/);
        assert.throws(() => app.tool("a", { undo: { call: send, key: "x" } }, send), /option key/);
        assert.throws(() => app.tool("a", { lookup: true }, send), /must be a function/);
        assert.throws(() => app.workflow("a", { undo: send }, send), /no option undo/);
        assert.throws(() => new App(NAME, { leases: 1 }), /no option leases/);
        assert.match((await failure(app.send("desk", 1, { id: 1 }))).message, /no option id/);

        const slow = app.tool("slow", { approval: async () => true }, send);
        assert.match((await failure(slow())).message, /true or false, at once/);
        assert.throws(() => app.tool("slow", send), /already/);

        await app.holds();
        const late = app.tool("late", { timeout: -1 }, send);
        assert.match((await failure(late())).message, /timeout/);

        const other = new App(NAME);
        const early = other.tool("early", { dedupesFor: "a day" }, send);
        const error = await failure(early());
        assert(error instanceof ow.Invalid && /dedupes_for/.test(error.message), error);
    """)
    assert node.provider.effects == []


async def test_a_first_call_gets_what_a_repeat_gets(node):
    await node.run("""
        const app = new App(NAME);
        const charge = app.tool("charge", { key: "order" }, async (args) => {
          return { id: await post("charges", args), at: new Date(0), gone: undefined };
        });
        const expected = { id: "charges-1", at: "1970-01-01T00:00:00.000Z" };
        assert.deepEqual(await charge({ order: 7 }), expected);
        assert.deepEqual(await charge({ order: 7 }), expected);

        const odd = async (args) => new Set([await post("mails", args)]);
        const mail = app.tool("mail", { key: "order" }, odd);
        for (const _ of [1, 2]) {
          assert.match((await failure(mail({ order: 7 }))).message, /class Set/);
        }
        const quiet = app.tool("quiet", { returns: false }, odd);
        assert.equal(await quiet({ order: 8 }), null);
    """)
    assert [kind for kind, _ in node.provider.effects] == ["charges", "mails", "mails"]


async def test_some_results_confirm_nothing(node):
    await node.run("""
        const app = new App(NAME);
        const refuse = app.tool("refuse", () => { throw new ow.Refused("no"); });
        const results = {
          error: () => ({ results: [new Error("declined")] }),
          response: () => new Response("", { status: 500 }),
          promise: () => [Promise.resolve(1)],
          generator: function* () {},
          others: () => refuse(),
          unawaited: () => { refuse({ at: new Date() }); return 1; },
        };
        await Promise.all(Object.entries(results).map(async ([name, code]) => {
          const tool = app.tool(name, { wait: 0.2, returns: name !== "response" }, code);
          const error = await failure(tool());
          assert(error instanceof ow.Held && error.kind === "unknown", `${name}: ${error}`);
        }));
        const holds = await app.holds();
        assert.deepEqual(holds.map((hold) => hold.tool).sort(), Object.keys(results).sort());
        assert(holds.every((hold) => hold.effectId));
    """)


async def test_a_tool_says_what_it_knows(node):
    await node.run("""
        const app = new App(NAME);
        const charge = app.tool("charge", { key: "order" }, async (args) => {
          if (args.cents < 0) throw new ow.Refused("card declined");
          if (current().number === 1) throw new ow.NotSent("busy", { retryAfter: 0.1 });
          return post("charges", { ...args, tenant: current().tenant });
        });
        const refused = await failure(charge({ order: 1, cents: -1 }));
        assert(refused instanceof ow.Refused && refused.reason === "card declined");
        await tenant("acme", () => charge({ order: 2, cents: 1 }));
        await tenant("zenith", () => charge({ order: 2, cents: 1 }));
        const other = tenant("acme", () => charge({ order: 2, cents: 2 }));
        assert((await failure(other)) instanceof ow.Conflict);

        const classify = (result) => { if (!result.ok) throw new ow.Refused("not ok"); };
        const soft = app.tool("soft", { classify }, () => ({ ok: false }));
        assert.equal((await failure(soft())).reason, "not ok");

        const options = { timeout: 0.3, settlesIn: 60, lookup: () => find(current().effectId) };
        const slow = app.tool("slow", options, async () => {
          await post("tables", {}, reference());
          await pause(3_600_000, null, { signal: current().signal });
        });
        assert.equal(await slow(), "tables-1");
    """)
    assert [body["tenant"] for body in node.provider.of("charges")] == ["acme", "zenith"]
    assert len(node.provider.of("tables")) == 1


async def test_a_rerun_meets_the_error_of_a_step_as_the_first_run_did(node):
    code = """
        class OutOfStock extends Error {
          sku = "a-1";
          apiKey = "sk_live";
          get isOurs() { return true; }
        }
        const app = new App(NAME, { lease: 2, errors: { OutOfStock } });
        const stock = app.step("stock", async () => {
          await post("reads", {});
          throw new OutOfStock("none left", { cause: new RangeError("below zero") });
        });
        const book = app.workflow("book", { key: "order" }, async () => {
          const error = await failure(stock());
          const { name, message, isOurs, cause } = error;
          const seen = [name, message, { ...error }, isOurs, cause instanceof RangeError];
          console.log(JSON.stringify(seen));
          await app.receive("go");
        });
    """
    first = await node.start(code + "await book({ order: 7 });")
    seen = await first.says('["Error","none left",{"sku":"a-1"},true,true]')
    await first.kill()
    again = 'await app.signal("book:7", "go"); await app.result("book:7");'
    assert await node.run(code + again) == seen
    assert len(node.provider.of("reads")) == 1


async def test_a_recorded_error_outlives_a_minifier_and_holds_if_its_class_is_gone(node):
    code = """
        class CLASS extends Error {}
        const app = new App(NAME, { errors: { LISTED: CLASS } });
        const stock = app.step("stock", () => { throw new CLASS("none left"); });
        const act = app.tool("act", (args) => post("acts", args));
        const book = app.workflow("book", { key: "order" }, async () => {
          const isOut = (await failure(stock())) instanceof CLASS;
          await app.receive("go");
          await act({ sent: isOut ? "voucher" : "parcel" });
        });
        const reaches = (state) => until(async () => (await app.status("book:7")).state === state);
    """

    async def build(name, listed, rest):
        await node.run(code.replace("CLASS", name).replace("LISTED", listed) + rest)

    await build("a", "OutOfStock", 'await book.start({ order: 7 }); await reaches("waiting");')
    await build("a", "Other", 'await app.signal("book:7", "go"); await reaches("held");')
    await build("b", "OutOfStock", 'await app.result("book:7");')
    assert node.provider.of("acts") == [{"sent": "voucher"}]


async def test_only_a_decision_undoes_an_effect(node):
    await node.run("""
        class NoThanks extends Error {}
        class OfLibrary extends Error {}
        const app = new App(NAME, { errors: { NoThanks } });
        const undo = (id, args) => post("refunds", args);
        const charge = app.tool("charge", { key: "order", undo }, (args) => post("charges", args));
        const table = app.tool("table", () => { throw new ow.Refused("full"); });
        const endings = {
          decided: () => { throw new NoThanks("no thanks"); },
          said: () => { throw new ow.Refused("sold out"); },
          plain: () => { throw new Error("token expired"); },
          bundled: () => { throw new OfLibrary("token expired"); },
          refused: () => table(),
          forgotten: () => { table(); },
          typo: () => undefined.cents,
          parser: () => JSON.parse("{"),
          library: async () => (await import("node:fs")).readFileSync("/no/such/file"),
          offline: () => fetch(process.env.PROVIDER_URL, { signal: AbortSignal.abort() }),
          mixed: () => Promise.any([table(), (async () => undefined.cents)()]),
          text: () => { throw "no"; },
        };
        const book = app.workflow("book", { key: "order" }, async ({ order }) => {
          await charge({ order });
          await endings[order]();
        });
        const errors = Object.fromEntries(await Promise.all(
          Object.keys(endings).map(async (order) => [order, await failure(book({ order }))])));
        assert.equal(errors.decided.cause.message, "no thanks");
        assert(errors.refused instanceof ow.Aborted && errors.refused.cause instanceof ow.Refused);
        const mishaps = "plain bundled typo parser library offline mixed text".split(" ");
        for (const order of mishaps) {
          assert(errors[order] instanceof ow.Held, `${order}: ${errors[order]}`);
        }
        assert.match(errors.plain.message, /token expired.*To abort on purpose, throw Refused/);
    """)
    refunded = {body["order"] for body in node.provider.of("refunds")}
    assert refunded == {"decided", "said", "refused", "forgotten"}


async def test_no_promise_in_a_result_ends_the_process(node):
    await node.run("""
        const app = new App(NAME);
        const fail = async () => { throw new Error("declined"); };
        const mail = app.tool("mail", { wait: 0.2 }, () => [1, 2].map(fail));
        assert((await failure(mail())) instanceof ow.Held);
    """)


async def test_an_object_of_a_class_hides_no_error_and_no_promise(node):
    await node.run("""
        class Box { constructor(inside) { this.inside = inside; } }
        const app = new App(NAME);
        for (const inside of [new Error("declined"), Promise.resolve(1)]) {
          const tool = app.tool(inside.constructor.name, { wait: 0.2 }, () => new Box([inside]));
          const error = await failure(tool());
          assert(error instanceof ow.Held, error);
        }
        class Charge extends Box { toJSON() { return "ch_1"; } }
        assert.equal(await app.tool("charge", () => new Charge(Promise.resolve()))(), "ch_1");
    """)


async def test_a_lookup_that_gives_an_empty_value_has_found_nothing(node):
    await node.run("""
        const app = new App(NAME);
        const lose = () => { throw new Error("no reply"); };
        const values = [new Map(), new Set(), NaN, 0n, Buffer.alloc(0), lose, Symbol("absent")];
        values.push(Response.json([]));
        await Promise.all(values.map(async (value, index) => {
          const tool = app.tool(`tool${index}`, { wait: 2, lookup: () => value }, lose);
          const error = await failure(tool());
          assert(error instanceof ow.Held, `${index}: ${error}`);
        }));
        const found = app.tool("found", { lookup: () => ({ id: 1n }) }, lose);
        assert.match((await failure(found())).message, /bigint/);
    """)


async def test_the_record_of_an_error_has_no_field_that_is_named_like_a_credential(node):
    await node.run("""
        const app = new App(NAME);
        const names = ["secretKey", "secretAccessKey", "private_key", "credentials", "passphrase",
          "auth", "cookies", "passwd", "jwt", "connectionString"];
        const kept = { key: "a-1", inputTokens: 3, author: "ann" };
        const fields = Object.fromEntries(names.map((name) => [name, "hunter2"]));
        const headers = [["Authorization", "Bearer hunter2"]];
        const read = app.step("read", () => {
          throw Object.assign(new Error("denied"), fields, kept, { headers });
        });
        const book = app.workflow("book", async () => ({ ...(await failure(read())) }));
        assert.deepEqual(await book(), kept);
    """)
