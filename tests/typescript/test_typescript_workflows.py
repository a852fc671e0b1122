"""What only JavaScript has to get right in a workflow: promises, timers and async context."""


async def test_a_suspended_run_stops_where_it_stands_unless_it_has_a_timer(node):
    await node.run("""
        const app = new App(NAME);
        const events = [];
        const wait = app.workflow("wait", { key: "name" }, async ({ name }) => {
          events.push(name);
          const timer = name === "timed" && setTimeout(() => {}, 3_600_000);
          try {
            return await app.receive("go");
          } finally {
            clearTimeout(timer);
            events.push(`${name} ended`);
          }
        });
        const ids = [await wait.start({ name: "timed" }), await wait.start({ name: "idle" })];
        await until(async () => (await app.status(ids[1])).state === "waiting");
        await app.workflow("nap", () => app.sleep(2.5))();
        for (const id of ids) {
          await app.signal(id, "go", 1);
          assert.equal(await app.result(id), 1);
        }
        assert.deepEqual(events.sort(), ["idle", "idle", "idle ended", "timed", "timed ended"]);
    """)


async def test_waits_can_race_and_a_cancelled_receive_takes_nothing(node):
    await node.run("""
        const app = new App(NAME);
        let hasRaced = false;
        const race = app.workflow("race", async () => {
          const lost = new AbortController();
          await Promise.race([app.receive("paid", { signal: lost.signal }), app.sleep(0.1)]);
          lost.abort();
          const late = await failure(app.receive("never", { timeout: 0.1 }));
          hasRaced = late instanceof ow.TimeoutError;
          return app.receive("paid");
        });
        const id = await race.start();
        await until(() => hasRaced);
        await app.signal(id, "paid", { cents: 900 });
        assert.deepEqual(await app.result(id), { cents: 900 });
    """)


async def test_the_async_context_of_a_caller_reaches_its_step_and_nobody_elses_work(node):
    await node.run("""
        import { AsyncLocalStorage } from "node:async_hooks";
        const user = new AsyncLocalStorage();
        const app = new App(NAME);
        const who = app.step("who", () => user.getStore() ?? "nobody");
        const tool = app.tool("tool", () => user.getStore() ?? "nobody");
        app.inbox("desk", (message) => [user.getStore() ?? "nobody", message.payload]);
        const names = ["ann", "bob"];
        const asked = names.map((name) => user.run(name, () => who({ name })));
        assert.deepEqual(await Promise.all(asked), names);
        assert.equal(await tool(), "nobody");
        assert.deepEqual(await app.ask("desk", { snake_case: 1 }), ["nobody", { snake_case: 1 }]);
    """)


async def test_a_call_that_outlives_its_workflow_is_refused(node):
    await node.run("""
        const app = new App(NAME);
        const mail = app.tool("mail", (args) => post("mails", args));
        let release, stray;
        const released = new Promise((resolve) => { release = resolve; });
        await app.workflow("book", () => { stray = released.then(() => mail()); })();
        release();
        assert.match((await failure(stray)).message, /has ended, so nothing was sent/);

        const other = new App(`${NAME}-other`).tool("mail", (args) => post("mails", args));
        const across = app.workflow("across", async () => (await failure(other())).message);
        assert.match(await across(), /cannot call another app/);
    """)
    assert node.provider.effects == []


async def test_a_block_gives_its_value_and_its_error_as_they_are(node):
    await node.run("""
        const app = new App(NAME);
        const undo = (id) => post("refunds", { id });
        const charge = app.tool("charge", { key: "order", undo }, (args) => post("charges", args));
        const mail = app.tool("mail", { quote: () => 3 }, (args) => post("mails", args));
        const value = new Map();
        const first = await app.begin("chat", { deadline: 60 }, async (block) => {
          await charge({ order: 7 });
          assert.equal(await mail.onCommit({ order: 7 }), 3);
          block.suspend();
          return value;
        });
        assert(first === value && (await app.status("chat")).state === "open");
        const error = new ow.Refused("no thanks");
        assert((await failure(app.begin("chat", () => { throw error; }))) === error);
        assert.equal((await app.status("chat")).state, "aborted");

        const within = (staged, { budget }) => staged[0].quote <= budget || "over the budget";
        const plan = app.workflow("plan", { checks: { within } }, (args) => mail.onCommit(args));
        assert.match((await failure(plan({ budget: 2 }))).message, /over the budget/);
        await plan({ budget: 3 });
    """)
    assert node.provider.effects == [
        ("charges", {"order": 7}),
        ("refunds", {"id": "charges-1"}),
        ("mails", {"budget": 3}),
    ]
