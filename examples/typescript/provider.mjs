// A payment provider that honours Idempotency-Key, and loses its first reply for each charge.
import { createServer } from "node:http";

const charges = new Map();

const server = createServer((request, response) => {
  const key = request.headers["idempotency-key"];
  if (charges.has(key)) return response.end(JSON.stringify({ id: charges.get(key) }));
  charges.set(key, `ch_${charges.size + 1}`);
  console.log(`charged ${charges.get(key)}, and lost the reply`);
  response.destroy();
});

server.listen(Number(process.env.PORT ?? 8480), "127.0.0.1", () => {
  console.log(`export PROVIDER_URL=http://127.0.0.1:${server.address().port}`);
});
