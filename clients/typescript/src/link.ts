/** Posts a sealed envelope, and believes only a reply that is sealed upon it. */

import http from "node:http";
import https from "node:https";
import { CredentialFile } from "./credential.js";
import { sealed, verifies } from "./envelope.js";
import { Invalid, Misconfigured } from "./errors.js";
import type { AppOptions } from "./types.js";
import { type Fields, isPlain } from "./values.js";

const LARGEST_REPLY = 8 << 20;
const LONGEST_RETRY_AFTER = 3600;
const FINAL = new Map<unknown, new (message: string) => Error>([
  ["invalid", Invalid],
  ["too_large", Invalid],
  ["conflict", Invalid],
  ["forbidden", Misconfigured],
  ["unverified", Misconfigured],
  ["untimely", Misconfigured],
  ["not_found", Misconfigured],
]);
const NOT_CONNECTED = new Set<unknown>(["ECONNREFUSED", "ENOTFOUND", "EAI_AGAIN"]);

/** No sealed reply came, and another try may get one. */
export class Unanswered extends Error {
  retryAfter = 0;
  /** False if the request surely never reached the site. */
  left = true;
}

interface Exchange {
  session: string;
  seconds: number;
  signal: AbortSignal;
}

interface Reply {
  status: number;
  retryAfter: number;
  body: Fields;
}

export class Link {
  readonly #base: URL;
  readonly #credential: CredentialFile;
  readonly #agent: http.Agent;

  constructor(options: AppOptions) {
    const url = options.url ?? process.env.ONCEWARD_URL;
    const credential = options.credential ?? process.env.ONCEWARD_CREDENTIAL;
    if (!url || !credential) {
      throw new Misconfigured(
        `The app has no ${url ? "credential" : "site"}. Set ONCEWARD_URL and ` +
          "ONCEWARD_CREDENTIAL, or for a local server run `onceward dev -- COMMAND`.",
      );
    }
    this.#base = checkedUrl(url, options.plaintext === true);
    this.#credential = new CredentialFile(credential);
    // An idle connection is closed before the server would close it.
    const pool = { keepAlive: true, timeout: 2000 };
    const isSecure = this.#base.protocol === "https:";
    this.#agent = isSecure ? new https.Agent({ ...options.tls, ...pool }) : new http.Agent(pool);
  }

  get site(): string {
    return this.#base.host;
  }

  close(): void {
    this.#agent.destroy();
  }

  /** Gives the payload of the reply. Any error other than `Unanswered` would only recur. */
  async post(route: string, payload: string, exchange: Exchange): Promise<Fields> {
    const credential = this.#credential.current();
    const envelope = sealed(credential, route, payload);
    const reply = await this.#exchange(route, JSON.stringify(envelope), exchange);
    if (reply.status !== 200) throw this.#problem(reply);
    const { body } = reply;
    if (!verifies(credential, envelope.payload_digest, body) || body.route_status !== "reply") {
      throw new Unanswered("the seal of its answer does not match");
    }
    return JSON.parse(String(body.payload));
  }

  async #exchange(route: string, body: string, exchange: Exchange): Promise<Reply> {
    const url = new URL(`${this.#base.href.replace(/\/+$/, "")}/v1/${route}`);
    const request = (url.protocol === "https:" ? https : http).request(url, {
      method: "POST",
      agent: this.#agent,
      signal: exchange.signal,
      headers: { "Content-Type": "application/json", "Onceward-Session": exchange.session },
    });
    // Whether the process stays alive depends on who waits, and not on an open `listen`.
    request.on("socket", (socket) => socket.unref());
    const giveUp = () => request.destroy(new Error("it timed out"));
    const timer = setTimeout(giveUp, exchange.seconds * 1000).unref();
    try {
      const response = await new Promise<http.IncomingMessage>((resolve, reject) => {
        request.on("response", resolve).on("error", reject).end(body);
      });
      return {
        status: response.statusCode ?? 0,
        retryAfter: secondsToRetry(response.headers["retry-after"]) ?? 0,
        body: await read(response),
      };
    } catch (error) {
      const { code, message } = error as NodeJS.ErrnoException;
      throw Object.assign(new Unanswered(message || code), { left: !NOT_CONNECTED.has(code) });
    } finally {
      clearTimeout(timer);
    }
  }

  /** Nothing here is sealed, so none of it is ever taken for an outcome. */
  #problem({ status, retryAfter, body }: Reply): Error {
    const message = typeof body.message === "string" ? body.message.slice(0, 2000) : "";
    const Final = FINAL.get(body.error);
    if (Final && status >= 400 && status < 500) return new Final(message);
    if (status === 413) {
      return new Misconfigured(`A proxy in front of ${this.site} must let 4 MiB through.`);
    }
    if (status >= 300 && status < 400) {
      return new Misconfigured(`${this.site} redirects, which is never followed. Check the URL.`);
    }
    return Object.assign(new Unanswered(`HTTP ${status}. ${message}`), { retryAfter });
  }
}

async function read(response: http.IncomingMessage): Promise<Fields> {
  const chunks: Buffer[] = [];
  let size = 0;
  for await (const chunk of response) {
    size += chunk.length;
    if (size > LARGEST_REPLY) throw new Error("its answer is too large");
    chunks.push(chunk);
  }
  try {
    const body = JSON.parse(Buffer.concat(chunks).toString());
    return isPlain(body) ? body : {};
  } catch {
    return {};
  }
}

/** Reads a `Retry-After` header. */
export function secondsToRetry(header: unknown): number | undefined {
  if (typeof header !== "string" || !header.trim()) return undefined;
  const seconds = Number.isNaN(+header) ? (Date.parse(header) - Date.now()) / 1000 : +header;
  return Number.isNaN(seconds) ? undefined : Math.min(Math.max(seconds, 0), LONGEST_RETRY_AFTER);
}

/** Its errors do not quote the URL, which may hold a password. */
function checkedUrl(text: string, plaintext: boolean): URL {
  const url = URL.canParse(text) ? new URL(text) : undefined;
  if (!url || !["http:", "https:"].includes(url.protocol) || /[?#]/.test(url.href)) {
    throw new Invalid("The URL must look like https://HOST:PORT/PATH.");
  }
  const isLoopback = /^(localhost|127(\.\d+){3}|\[::1\])$/.test(url.hostname);
  if (url.protocol === "http:" && !plaintext && !isLoopback) {
    throw new Invalid(
      `${url.hostname} is not a loopback address, and seals hide nothing. Use https, or allow ` +
        "plaintext if the network between is private.",
    );
  }
  return url;
}
