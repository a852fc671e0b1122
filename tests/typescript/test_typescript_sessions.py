"""The package's side of a session: seals, the credential, a site that is away, and exiting."""

import asyncio
import json
import re
import signal
from pathlib import Path

from support.certificates import certificate
from support.proxy import Fault, Proxy
from support.scripted_http import serving
from support.typescript import ROOT
from support.waiting import until

CHARGE = """
    const app = new App(NAME, { lease: 2, patience: Number(process.env.PATIENCE ?? 60) });
    const charge = app.tool("charge", (args) => post("charges", args));
"""


async def test_seals_are_those_of_the_test_vectors(node):
    page = (ROOT / "docs" / "wire-format.md").read_text()
    credential, *vectors = map(json.loads, re.findall(r"```json\n(.*?)```", page, re.S))
    (path := node.folder / "credential.json").write_text(json.dumps(credential))
    path.chmod(0o600)
    said = await node.run(f"""
        const dist = "../node_modules/onceward/dist";
        const {{ CredentialFile }} = await import(`${{dist}}/credential.js`);
        const {{ sealOf, verifies }} = await import(`${{dist}}/envelope.js`);
        const credential = new CredentialFile({json.dumps(str(path))}).current();
        for (const {{ previous, envelope }} of {json.dumps(vectors)}) {{
          console.log(sealOf(credential, previous, envelope));
          assert(verifies(credential, previous, envelope));
          for (const [name, field] of Object.entries(envelope)) {{
            assert(!verifies(credential, previous, {{ ...envelope, [name]: field + 1 }}));
          }}
        }}
    """)
    assert said.split() == [vector["envelope"]["payload_digest"] for vector in vectors]


async def test_only_a_sealed_reply_is_believed_and_no_redirect_is_followed(node):
    def answer(request):
        if request.path.startswith("/moved"):
            return 307, None, {"Location": node.site.settings["ONCEWARD_URL"] + "/v1/open"}
        return 200, json.loads(request.body) | {"route_status": "reply", "payload": "{}"}

    with serving(answer) as port:
        await node.run(f"""
            const ask = (path) => failure(
              new App(NAME, {{ url: "http://127.0.0.1:{port}" + path, patience: 0.2 }}).holds());
            const forged = await ask("");
            assert(forged instanceof ow.Unavailable);
            assert.match(forged.message, /seal of its answer does not match.*Nothing was sent/);
            assert.match((await ask("/moved")).message, /redirects, which is never followed/);
        """)


async def test_a_careless_set_up_is_refused_and_a_new_credential_needs_no_restart(node):
    good = Path(node.site.settings["ONCEWARD_CREDENTIAL"]).read_text()
    await node.run(f"""
        import {{ chmodSync, writeFileSync }} from "node:fs";
        const why = async (options) => (await failure(new App(NAME, options).holds())).message;
        const good = {json.dumps(good)};
        const credential = new URL("own.json", import.meta.url).pathname;
        assert.match(await why({{ url: "http://site.invalid" }}), /not a loopback address/);
        assert.match(await why({{ url: "" }}), /onceward dev/);
        assert.doesNotMatch(await why({{ credential: good }}), /[0-9a-f]{{64}}/);
        assert.doesNotMatch(await why({{ credential: btoa(good) }}), /\\w{{20}}/);
        writeFileSync(credential, good.replace(/[0-9a-f]{{64}}/, "0".repeat(64)));
        chmodSync(credential, 0o644);
        assert.match(await why({{ credential }}), /chmod 600/);
        chmodSync(credential, 0o600);
        const app = new App(NAME, {{ credential }});
        assert((await failure(app.holds())) instanceof ow.Misconfigured);
        assert((await failure(app.serve())) instanceof ow.Misconfigured);
        writeFileSync(credential, good, "utf16le");
        assert.match(await why({{ credential }}), /JSON and UTF-8/);
        writeFileSync(credential, "\\ufeff" + good.replaceAll("\\n", "\\r\\n"));
        assert.deepEqual(await app.holds(), []);
    """)


async def test_https_needs_a_certificate_that_is_trusted(node):
    cert, key = map(str, certificate(node.folder, "site"))
    await node.run(f"""
        import {{ readFileSync }} from "node:fs";
        import {{ connect }} from "node:net";
        import {{ createServer }} from "node:tls";
        const [cert, key] = {json.dumps([cert, key])}.map((path) => readFileSync(path));
        const front = createServer({{ cert, key }}, (socket) => {{
          const site = connect({node.site.port}, "127.0.0.1").on("error", () => {{}});
          socket.on("error", () => {{}}).unref().pipe(site.unref()).pipe(socket);
        }});
        await new Promise((ready) => front.listen(0, "127.0.0.1", ready).unref());
        const url = `https://127.0.0.1:${{front.address().port}}`;
        const untrusted = await failure(new App(NAME, {{ url, patience: 0.1 }}).holds());
        assert.match(untrusted.message, /self-signed certificate/);
        assert.deepEqual(await new App(NAME, {{ url, tls: {{ ca: cert }} }}).holds(), []);
    """)


async def test_lost_requests_and_replies_change_nothing(node):
    losses = [Fault.DROP_REPLY, None, Fault.DROP_REQUEST, None, None] * 12
    async with Proxy(lambda _: losses.pop(0) if losses else None) as proxy:
        url = f"http://127.0.0.1:{await proxy.http(node.site.port)}"
        code = "for (let n = 0; n < 10; n++) await charge({ n });"
        await node.run(CHARGE.replace("lease: 2", "lease: 10") + code, ONCEWARD_URL=url)
    assert node.provider.of("charges") == [{"n": n} for n in range(10)]


async def test_a_partition_is_told_honestly_and_the_late_outcome_counts(node):
    node.provider.faults = ["hang"]
    code = """
        const held = await failure(charge({ order: 7 }));
        assert(held instanceof ow.Held && /outcome of charge is unknown/.test(held.message), held);
        const unsent = await failure(charge({ order: 8 }));
        assert(unsent instanceof ow.Unavailable && /Nothing was sent/.test(unsent.message), unsent);
        console.log("cut off");
        await proceed();
        await until(() => app.holds().then(() => true, () => false));
        console.log(await charge({ order: 7 }), await charge({ order: 7 }));
    """
    async with Proxy() as proxy:
        url = f"http://127.0.0.1:{await proxy.http(node.site.port)}"
        program = await node.start(CHARGE + code, ONCEWARD_URL=url, PATIENCE="1")
        await until(lambda: node.provider.requests)
        proxy.plan = lambda _: Fault.DROP_REQUEST
        node.provider.release.set()
        await program.says("cut off")
        proxy.plan = lambda _: None
        program.proceed()
        assert await program.exits() == "charges-1 charges-2"
    assert node.provider.of("charges") == [{"order": 7}] * 2  # the second was asked for anew


async def test_an_order_that_comes_too_late_is_not_carried_out(node):
    await node.run("""
        const app = new App(NAME);
        const charge = app.tool("charge", { key: "order" }, () => post("charges", current()));
        await app.holds();
        await new Promise(setImmediate).then(() => new Promise(setImmediate));
        // As after a machine's sleep, only the wall clock has moved since the listen left.
        const now = Date.now;
        Date.now = () => now() + 100_000;
        await charge({ order: 7 });
    """)
    assert [body["number"] for body in node.provider.of("charges")] == [2]


async def test_a_workflow_goes_on_through_a_restart_of_the_server(node):
    node.provider.faults = [None, "hang"]
    code = """
        const book = app.workflow("book", async () => {
          return [await charge({ n: 1 }), await charge({ n: 2 })];
        });
        console.log(String(await book()));
    """
    program = await node.start(CHARGE + code)
    await until(lambda: node.provider.requests == 2)
    await asyncio.to_thread(node.site.stop)
    node.provider.release.set()
    await asyncio.to_thread(node.site.start)
    assert await program.exits() == "charges-1,charges-2"
    assert node.provider.requests == 2


async def test_sessions_that_are_lost_at_once_point_to_the_load_balancer(node):
    await node.run("""
        import { createServer } from "node:http";
        import { json } from "node:stream/consumers";
        const { CredentialFile } = await import("../node_modules/onceward/dist/credential.js");
        const { sealOf } = await import("../node_modules/onceward/dist/envelope.js");
        const credential = new CredentialFile(process.env.ONCEWARD_CREDENTIAL).current();
        const server = createServer(async (request, response) => {
          const asked = await json(request);
          const payload = asked.route_status === "open" ? "{}" : '{"gone": "It is not here."}';
          const reply = { ...asked, route_status: "reply", payload };
          reply.payload_digest = sealOf(credential, asked.payload_digest, reply);
          response.end(JSON.stringify(reply));
        });
        await new Promise((ready) => server.listen(0, "127.0.0.1", ready).unref());
        server.on("connection", (socket) => socket.unref());
        const app = new App(NAME, { url: `http://127.0.0.1:${server.address().port}` });
        assert.match((await failure(app.holds())).message, /load balancer must keep/);
    """)


WAITER = """
    const app = new App(NAME, { lease: 300 });
    const mail = app.tool("mail", (args) => post("mails", args));
    const remind = app.workflow("remind", { key: "order" }, async (args) => {
      await mail(args);
      return mail({ text: await app.receive("reply") });
    });
"""


async def test_a_script_exits_by_itself_and_a_worker_takes_over_without_waiting_for_its_lease(node):
    assert await node.run(WAITER + "console.log(await remind.start({ order: 7 }));") == "remind:7"
    worker = await node.start(WAITER + 'await app.serve(); console.log("stopped");')
    await node.run('await new App(NAME).signal("remind:7", "reply", "thanks");')
    await until(lambda: node.provider.requests == 2)
    worker.process.send_signal(signal.SIGTERM)
    assert await worker.exits() == "stopped"
    assert await node.run(WAITER + 'console.log(await app.result("remind:7"));') == "mails-2"
    assert node.provider.of("mails") == [{"order": 7}, {"text": "thanks"}]


async def test_close_does_not_wait_for_a_workflow_that_waits(node):
    await node.run(
        WAITER
        + """
        const id = await remind.start({ order: 7 });
        const result = failure(app.result(id));
        await until(async () => (await app.status(id)).waits.length);
        await app.close();
        assert((await result) instanceof ow.Unavailable, await result);
        """
    )
    assert node.provider.of("mails") == [{"order": 7}]


async def test_close_waits_for_a_call_in_flight(node):
    node.provider.faults = ["hang"]
    program = await node.start(
        CHARGE
        + """
        const charged = charge({ order: 7 });
        await proceed();
        const closed = app.close();
        assert((await failure(charge({ order: 8 }))) instanceof ow.Unavailable);
        console.log("closing");
        console.log(await charged);
        await closed;
        """
    )
    await until(lambda: node.provider.requests)
    program.proceed()
    await program.says("closing")
    node.provider.release.set()
    assert await program.exits() == "charges-1"


async def test_a_worker_that_the_site_turns_away_can_still_be_stopped(node):
    await node.run("""
        import { copyFileSync, readFileSync, writeFileSync } from "node:fs";
        import { once } from "node:events";
        const credential = new URL("own.json", import.meta.url).pathname;
        copyFileSync(process.env.ONCEWARD_CREDENTIAL, credential);
        const app = new App(NAME, { credential, lease: 2 });
        const charge = app.tool("charge", (args) => post("charges", args));
        const served = app.serve();
        await charge({ order: 7 });
        const wrong = readFileSync(credential, "utf8").replace(/[0-9a-f]{64}/, "0".repeat(64));
        writeFileSync(credential, wrong);
        await once(process, "warning");
        setTimeout(() => assert.fail("It has not stopped."), 20_000).unref();
        process.kill(process.pid, "SIGTERM");
        await served;
    """)


async def test_close_waits_for_a_call_whose_session_was_lost_and_reports_it(node):
    await node.run("""
        const app = new App(NAME, { lease: 1 });
        let hasEnded = false, thaw;
        const thawed = new Promise((resolve) => { thaw = resolve; });
        const charge = app.tool("charge", { key: "order", wait: 0.2 }, async (args) => {
          Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 2000);
          await thawed;
          const id = await post("charges", args);
          hasEnded = true;
          return id;
        });
        assert((await failure(charge({ order: 7 }))) instanceof ow.Held);
        setTimeout(thaw, 2000);
        await app.close();
        assert(hasEnded);
        process.exit();
    """)
    again = """
        const charge = new App(NAME).tool("charge", { key: "order", wait: 2 }, assert.fail);
        console.log(await charge({ order: 7 }));
    """
    assert await node.run(again) == "charges-1"


async def test_close_gives_up_on_such_a_call_after_its_timeout(node):
    await node.run("""
        const app = new App(NAME, { lease: 1 });
        const charge = app.tool("charge", { key: "order", wait: 0.2, timeout: 4 }, () => {
          Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 2000);
          return new Promise(() => {});
        });
        assert((await failure(charge({ order: 7 }))) instanceof ow.Held);
        await app.close();
    """)
