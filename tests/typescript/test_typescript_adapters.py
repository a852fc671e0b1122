"""The adapters, under their real frameworks with scripted models."""

import asyncio

import pytest
from support.typescript_agents import AI, OPENAI_AGENTS

CHARGE = """
    const seven = ["charge", { order: "7" }];
    const charge = (args) => post("charges", args);
    const traced = (args) => post("charges", args, reference());
    const lookup = () => find(current().effectId);
"""


@pytest.fixture(autouse=True)
def newest(node):
    """The AI SDK asks for a newer Node than the package does."""
    node.use_newest()


@pytest.fixture(params=[AI, OPENAI_AGENTS], ids=["ai", "openai-agents"])
def framework(request):
    return request.param + CHARGE


async def test_a_retry_after_a_lost_reply_charges_twice_without_us_and_once_with_us(
    node, framework
):
    node.provider.faults = ["lose", None, "lose", "lose"]
    await node.run(
        framework
        + """
        const script = (order) => [[["charge", { order }]], [["charge", { order }]], "Done."];
        assert.equal(await play({ charge }, script("bare"), { bare: true }), "Done.");

        const guard = new Onceward(app, { charge: { lookup, settlesIn: 60 } });
        for (const stream of [false, true]) {
          const order = stream ? "streamed" : "guarded";
          assert.equal(await play({ charge: traced }, script(order), { guard, stream }), "Done.");
          assert.match(seen.results[0], /^charges-/);
          assert.match(seen.results[1], /was not sent. The same call of charge has succeeded/);
        }
        """
    )
    orders = [body["order"] for body in node.provider.of("charges")]
    assert orders == ["bare", "bare", "guarded", "streamed"]


async def test_a_model_can_repeat_on_purpose_and_a_redelivered_turn_sends_nothing(node, framework):
    await node.run(
        framework
        + """
        const guard = new Onceward(app);
        const allow = (told) => [["onceward_allow_repeat", { effect_id: /"(.*?)"/.exec(told)[1] }]];
        await play({ charge }, [[seven, seven], [seven], allow, [seven], "Done."], { guard });
        assert.equal(seen.results.at(-1), "charges-2");

        const options = { guard, conversation: "other", turn: "request-1" };
        for (const _ of [1, 2]) {
          await play({ charge }, [[seven], "Done."], options);
          assert.match(seen.results[0], /charges-3/);
        }
        await play({ charge }, [[seven], "Done."], { guard, conversation: "other" });
        assert.deepEqual(seen.results, ["charges-4"]);
        """
    )
    assert node.provider.requests == 4


async def test_a_hold_stops_the_run_until_an_operator_decides(node, framework):
    node.provider.faults = ["lose"]
    program = await node.start(
        framework
        + """
        const guard = new Onceward(app, { charge: { wait: 0.2 } });
        const script = [[seven], "Done."];
        const held = await failure(play({ charge }, script, { guard }));
        assert(held instanceof ow.Held && held.kind === "unknown", held);
        assert.deepEqual(script, ["Done."]);  // the model was not asked again
        for (const stream of [false, true]) {
          for (const script of [["Done."], [[seven], "Done."]]) {
            const error = await failure(play({ charge }, script, { guard, stream }));
            assert(error instanceof ow.Held, error);
          }
        }
        console.log(held.effectId);
        await proceed();
        assert.equal(await play({ charge }, [[seven], "Done."], { guard }), "Done.");
        assert.match(seen.results[0], /has succeeded/);
        """
    )
    resolve = ["resolve", await program.says(), "--happened", "--result", '"charges-1"']
    await asyncio.to_thread(node.site.command, *resolve)
    program.proceed()
    await program.exits()
    assert node.provider.requests == 1


async def test_an_approved_call_goes_out_as_corrected_after_a_reminder(node, framework):
    program = await node.start(
        framework
        + """
        const guard = new Onceward(app, { charge: { approval: true } });
        const held = await failure(play({ charge }, [[seven], "Done."], { guard }));
        assert.equal(held.kind, "approval");
        console.log(held.effectId);
        await proceed();
        const reminded = () => (assert.match(seen.prompt, /has been approved since/), [seven]);
        await play({ charge }, [reminded, "Done."], { guard });
        """
    )
    approve = ["approve", await program.says(), "--args", '{"order": "8"}']
    await asyncio.to_thread(node.site.command, *approve)
    assert node.provider.effects == []
    program.proceed()
    await program.exits()
    assert node.provider.of("charges") == [{"order": "8"}]


async def test_errors_and_contracts(node, framework):
    await node.run(
        framework
        + """
        class Declined extends Error {}
        const guard = new Onceward(app, {
          pay: { key: "order", refusals: [Declined] },
          search: { readOnly: true },
          commit: {},
        });
        const tools = {
          pay: () => { throw new Declined("card declined"); },
          search: (args) => post("reads", args),
          commit: async (args) => { await post("commits", args); throw new Error("hook failed"); },
        };
        const all = Object.keys(tools).map((name) => [name, { order: "7" }]);
        await play(tools, [all, all, "Done."], { guard });
        assert.match(seen.results[3], /card declined/);
        assert.match(seen.results[5], /was not sent.*may have acted/);
        assert.deepEqual(await app.holds(), []);

        const why = async (contracts, functions, options) => {
          const guard = new Onceward(new App(NAME), contracts);
          const played = play(functions, [[seven], "Done."], { guard, ...options });
          return (await failure(played)).message;
        };
        assert.match(await why({ chrage: { key: "order" } }, { charge }), /chrage matches no tool/);
        const keyless = app.tool("keyless", charge);
        assert.match(await why({}, { charge: keyless }), /with no key/);
        const context = { shop: "acme" };
        const keyed = { charge: { key: "order" } };
        assert.match(await why(keyed, { charge }, { context }), /tenant: SHARED/);
        assert.throws(() => new Onceward(app, { a: { readOnly: true, key: "x" } }), /no other/);
        assert.throws(() => new Onceward(app, { a: { expiresIn: 1 } }), /no option expiresIn/);
        assert.throws(() => new Onceward(app, { pay: { key: "id" } }), /another contract/);
        """
    )
    assert sorted(kind for kind, _ in node.provider.effects) == ["commits", "reads", "reads"]


async def test_tenants_keep_their_keys_apart_and_a_tool_of_the_app_keeps_its_contract(
    node, framework
):
    node.provider.faults = [None, None, None, "lose"]
    await node.run(
        framework
        + """
        const contract = { key: "order", tenant: (_, { shop }) => shop };
        const guard = new Onceward(app, { charge: contract });
        for (const shop of ["acme", "zenith", "acme"]) {
          await play({ charge }, [[seven], "Done."], { guard, context: { shop } });
        }
        const mail = app.tool("mail", { key: "order", wait: 0.2 }, (args) => post("mails", args));
        const send = (order) => play({ mail }, [[["mail", { order }]], "Done."], {
          guard: new Onceward(app), stream: true });
        await tenant("acme", () => send("7"));
        await tenant("acme", () => send("7"));
        assert((await failure(send("8"))) instanceof ow.Held);
        """
    )
    assert [kind for kind, _ in node.provider.effects] == ["charges", "charges", "mails", "mails"]


async def test_the_ai_sdk_cannot_end_a_run_past_a_hold_in_any_of_its_ways(node):
    node.provider.faults = ["lose"]
    await node.run(
        AI
        + CHARGE
        + """
        const guard = new Onceward(app, { charge: { wait: 0.2 }, answer: { readOnly: true } });
        const tools = {
          charge: tool({ inputSchema: parameters, execute: charge }),
          answer: tool({ inputSchema: parameters }),
        };
        const answer = ["answer", { order: "7" }];
        const options = { conversation: "chat" };
        for (const response of [[seven], [seven, answer], [answer]]) {
          const settings = { model: modelOf([response]), tools, prompt: "Charge my order" };
          const error = await failure(generateText(guard.protect(settings, options)));
          assert(error instanceof ow.Held, error);
        }
        const prepareCall = (call) => guard.protect(call, options);
        const agent = new ToolLoopAgent({ model: modelOf(["Done."]), tools, prepareCall });
        assert((await failure(agent.generate({ prompt: "Go" }))) instanceof ow.Held);

        const settings = { model: modelOf(["Done."]), tools, prompt: "Go" };
        const streamed = streamText({ ...guard.protect(settings, options), onError() {} });
        assert((await failure(streamed.text)) instanceof ow.Held);

        const strict = new Onceward(new App(NAME), { answer: { key: "order" } });
        assert.throws(() => strict.protect({ tools, prompt: "Go" }, options), /cannot guard/);
        """
    )
    assert node.provider.requests == 1


async def test_an_approval_of_the_ai_sdk_that_is_resumed_twice_charges_once(node):
    await node.run(
        AI
        + CHARGE
        + """
        const guard = new Onceward(app);
        const tools = {
          charge: tool({ inputSchema: parameters, execute: charge, needsApproval: true }),
        };
        const go = (script, messages) => generateText(guard.protect(
          { model: modelOf(script), tools, messages, stopWhen: isStepCount(5) },
          { conversation: "chat" }));
        const asked = { role: "user", content: "Charge my order" };
        const paused = await go([[seven]], [asked]);
        const { approvalId } = paused.content.find((part) => part.type === "tool-approval-request");
        const response = { type: "tool-approval-response", approvalId, approved: true };
        const yes = { role: "tool", content: [response] };
        for (const _ of [1, 2]) {
          await go(["Done."], [asked, ...paused.response.messages, yes]);
          assert.match(seen.results[0], /charges-1/);
        }
        """
    )
    assert node.provider.requests == 1


async def test_a_saved_state_of_openai_agents_that_is_resumed_twice_charges_once(node):
    await node.run(
        OPENAI_AGENTS
        + CHARGE
        + """
        const guard = new Onceward(app);
        const options = { name: "charge", description: "", parameters, execute: charge };
        const tools = [guard.tool({ ...options, needsApproval: true })];
        const model = modelOf([[seven], "Done.", "Done."]);
        const agent = new Agent({ name: "clerk", model, tools });
        const paused = await guard.run(agent, "Charge my order", { conversation: "chat" });
        paused.state.approve(paused.interruptions[0]);
        const saved = paused.state.toString();
        for (const _ of [1, 2]) {
          await guard.run(agent, await RunState.fromString(agent, saved), { conversation: "chat" });
          assert.match(seen.results[0], /charges-1/);
        }

        const session = new MemorySession();
        const bare = new Agent({ name: "bare", model: modelOf([[seven]]), tools: [tool(options)] });
        const triage = new Agent({ name: "triage", model: modelOf([]), handoffs: [bare] });
        const refused = await failure(guard.run(triage, "Go", { session }));
        assert.match(refused.message, /not protected/);
        """
    )
    assert node.provider.requests == 1


async def test_a_sub_agent_of_openai_agents_shares_the_rules_and_the_holds_of_its_run(node):
    node.provider.faults = [None, "lose"]
    await node.run(
        OPENAI_AGENTS
        + CHARGE
        + """
        const guard = new Onceward(app, { charge: { wait: 0.2 }, clerk: { delegates: true } });
        const options = { name: "charge", description: "", parameters, execute: charge };
        const tools = [guard.tool(options)];
        const delegate = (conversation) => {
          const script = [[seven], [seven], "Done."];
          const clerk = new Agent({ name: "clerk", model: modelOf(script), tools });
          const ask = ["clerk", { input: "Charge order 7" }];
          const model = modelOf([[ask], "Done."]);
          const asTool = guard.protect(clerk).asTool({ toolName: "clerk", toolDescription: "" });
          const boss = new Agent({ name: "boss", model, tools: [asTool] });
          return guard.run(boss, "Go", { conversation });
        };
        assert.equal((await delegate("first")).finalOutput, "Done.");
        assert((await failure(delegate("second"))) instanceof ow.Held);
        """
    )
    assert node.provider.requests == 2


async def test_the_mcp_servers_of_openai_agents_are_guarded(node):
    node.provider.faults = [None, None, "lose"]
    await node.run(
        OPENAI_AGENTS
        + CHARGE
        + """
        const inputSchema = { type: "object", properties: { order: { type: "string" } } };
        const server = {
          name: "shop",
          listTools: async () => [{ name: "charge", inputSchema }],
          async callTool(_, args) {
            const content = [{ type: "text", text: await charge(args) }];
            return Object.assign(content, { isError: args.order === "8" });
          },
        };
        const guard = new Onceward(app, { charge: { wait: 0.2 } });
        const twice = (order) => {
          const model = modelOf([[["charge", { order }]], [["charge", { order }]], "Done."]);
          const agent = new Agent({ name: "clerk", model, mcpServers: [server] });
          return guard.run(agent, "Go", { conversation: order });
        };
        await twice("7");
        assert.match(seen.results[1], /has succeeded already/);
        await twice("8");
        assert.match(seen.results[1], /may have acted/);
        assert((await failure(twice("9"))) instanceof ow.Held);
        """
    )
    assert node.provider.requests == 3


async def test_an_mcp_call_that_fails_before_it_reaches_its_server_is_no_success(node):
    await node.run(
        OPENAI_AGENTS
        + CHARGE
        + """
        const inputSchema = { type: "object", properties: { order: { type: "string" } } };
        const server = {
          name: "shop",
          listTools: async () => [{ name: "charge", inputSchema }],
          toolMetaResolver() { throw new Error("no token"); },
          callTool: async (_, args) => [{ type: "text", text: await charge(args) }],
        };
        const guard = new Onceward(app, { charge: { key: "order", wait: 0.2 } });
        const model = modelOf([[seven], "Done."]);
        const agent = new Agent({ name: "clerk", model, mcpServers: [server] });
        const held = await failure(guard.run(agent, "Go", { conversation: "chat" }));
        assert(held instanceof ow.Held, held);
        assert.match((await app.holds())[0].reason, /before charge was answered/);
        """
    )
    assert node.provider.requests == 0


async def test_the_ai_sdk_hides_no_hold_behind_an_approval_or_a_cut_off_response(node):
    node.provider.faults = ["lose"]
    await node.run(
        AI
        + CHARGE
        + """
        const guard = new Onceward(app, { charge: { wait: 0.2 }, mail: {} });
        const plain = tool({ inputSchema: parameters, execute: charge });
        const asking = [
          { tools: { charge: plain, mail: { ...plain, needsApproval: true } } },
          { tools: { charge: plain, mail: plain }, toolApproval: { mail: "user-approval" } },
        ];
        const protect = (own) =>
          guard.protect({ prompt: "Go", onError() {}, ...own }, { conversation: "chat" });
        const read = async (settings) => {
          for await (const part of streamText(settings).fullStream) {
            if (part.type === "error") throw part.error;
          }
        };
        for (const own of asking) {
          for (const go of [generateText, read]) {
            const model = modelOf([[seven, ["mail", { order: "7" }]]]);
            const error = await failure(go(protect({ model, ...own })));
            assert(error instanceof ow.Held, error);
          }
        }

        const doGenerate = async (options) => (
          { ...await modelOf([[seven]]).doGenerate(options), finishReason: { unified: "length" } });
        const model = new MockLanguageModelV4({ doGenerate });
        assert((await failure(generateText(protect({ model, ...asking[0] })))) instanceof ow.Held);
        """
    )
    assert node.provider.requests == 1


DELEGATES = """
    const guard = new Onceward(app, { buy: { delegates: true } });
    const buySeven = ["buy", { order: "7" }];
"""


async def test_a_tool_that_delegates_cannot_make_an_effect_with_no_key(node, framework):
    await node.run(
        framework
        + DELEGATES
        + """
        const keyless = app.tool("keyless", charge);
        const flow = app.workflow("flow", (args) => keyless(args));
        const twice = (call) =>
          play({ buy: (args) => call(args) }, [[buySeven], [buySeven], "Done."], { guard });
        const messages = [
          (args) => app.send("billing", args),
          (args) => app.ask("billing", args, { timeout: 1 }),
          (args) => app.signal("keyed:7", "paid", args),
        ];
        for (const call of [keyless, flow, flow.start, ...messages]) {
          assert.match((await failure(twice(call))).message, /no key.*Nothing was sent/);
        }
        await twice(app.workflow("keyed", { key: "order" }, (args) => keyless(args)));
        await twice((args) => app.send("billing", args, { key: args.order }));
        app.inbox("prices", () => 5);
        const reads = new Onceward(app, { buy: { readOnly: true } });
        const buy = (args) => app.ask("prices", args);
        await play({ buy }, [[buySeven], "Done."], { guard: reads });
        await twice(app.tool("put", { idempotent: true }, (args) => post("puts", args)));
        """
    )
    assert [kind for kind, _ in node.provider.effects] == ["charges", "puts", "puts"]


HOLDING = """
    const pay = app.tool("pay", { key: "order", wait: 0.2 }, charge);
"""


async def test_a_tool_that_delegates_cannot_hide_a_hold(node, framework):
    node.provider.faults = ["lose"]
    await node.run(
        framework
        + DELEGATES
        + HOLDING
        + """
        const ways = [
          (args) => pay(args).catch(() => "It has failed."),
          (args) => pay(args).catch((cause) => { throw new Error("It has failed.", { cause }); }),
        ];
        for (const buy of ways) {
          const script = [[buySeven], "Done."];
          assert((await failure(play({ buy }, script, { guard }))) instanceof ow.Held);
          assert.deepEqual(script, ["Done."]);
        }
        """
    )
    assert node.provider.requests == 1


async def test_a_tool_of_the_ai_sdk_that_streams_still_stops_at_a_hold(node):
    node.provider.faults = ["lose"]
    await node.run(
        AI
        + CHARGE
        + DELEGATES
        + HOLDING
        + """
        async function* buy(args) {
          yield "paying";
          yield await pay(args);
        }
        for (const stream of [false, true]) {
          const error = await failure(play({ buy }, [[buySeven], "Done."], { guard, stream }));
          assert(error instanceof ow.Held, error);
        }
        const tools = { buy: tool({ inputSchema: parameters, execute: buy }) };
        const settings = { model: modelOf([[["buy", { order: "8" }]]]), tools, prompt: "Go" };
        const outputs = [];
        const { fullStream } = streamText(guard.protect(settings, { conversation: "other" }));
        for await (const part of fullStream) if ("output" in part) outputs.push(part.output);
        assert.deepEqual(outputs, ["paying", "charges-2", "charges-2"]);
        """
    )


async def test_a_plain_tool_of_openai_agents_cannot_delegate(node):
    await node.run(
        OPENAI_AGENTS
        + CHARGE
        + DELEGATES
        + HOLDING
        + """
        const buy = tool({ name: "buy", description: "", parameters, execute: (a) => pay(a) });
        const model = modelOf([[buySeven], "Done."]);
        const agent = new Agent({ name: "clerk", model, tools: [buy] });
        const error = await failure(guard.run(agent, "Go", { conversation: "chat" }));
        assert.match(error.message, /buy of clerk is not protected/);
        """
    )
    assert node.provider.requests == 0


async def test_a_sub_agent_of_the_ai_sdk_shares_the_turn_and_the_holds_of_its_run(node):
    await node.run(
        AI
        + CHARGE
        + DELEGATES
        + """
        const inner = new Onceward(app, { charge: {}, refund: { approval: true } });
        const sub = (script) => play({ charge, refund: charge }, script, { guard: inner });
        const buy = (args) => sub([[["charge", args]], "Done."]);
        const buying = (...orders) => orders.map((order) => ["buy", { order }]);

        await play({ buy }, [buying("again"), buying("again"), "Done."], { guard });
        await play({ buy }, [buying("a"), buying("b"), buying("a"), "Done."], { guard });
        for (const _ of [1, 2]) {
          await play({ buy }, [buying("redelivered"), "Done."], { guard, turn: "request-1" });
        }
        await play({ buy }, [buying("x", "y"), "Done."], { guard });
        const allow = (told) => [["onceward_allow_repeat", { effect_id: /"(.*?)"/.exec(told)[1] }]];
        const twice = () => sub([[seven], [seven], allow, [seven], "Done."]);
        await play({ buy: twice }, [[buySeven], "Done."], { guard });

        const quiet = () => sub([[["refund", { order: "7" }]], "Done."]).catch(() => "Failed.");
        const held = await failure(play({ buy: quiet }, [[buySeven], "Done."], { guard }));
        assert.equal(held.kind, "approval");
        """
    )
    orders = sorted(body["order"] for body in node.provider.of("charges"))
    assert orders == ["7", "7", "a", "a", "again", "b", "redelivered", "x", "y"]
