/** Works out the fields of a call from its arguments: its key, its tenant and its resource. */

import { Invalid } from "./errors.js";
import { SHARED } from "./markers.js";
import { functionOf, namesOf, textOf } from "./options.js";
import type { UserCode } from "./registry.js";
import { scope, tenant, tenantName } from "./scope.js";
import type { Json } from "./types.js";
import { type Fields, isPlain, toJson } from "./values.js";

type Args = Record<string, Json>;

export class Calls {
  /** The fields of the declaration that say what a call has. */
  readonly declared: Fields;
  /** The arguments that an approver cannot correct. Null stands for all. */
  readonly fixed: string[] | null;
  readonly #name: string;
  readonly #key: string[] | UserCode;
  readonly #tenant: unknown;
  readonly #resource: UserCode | undefined;
  readonly #approval: UserCode | undefined;

  constructor(name: string, options: Fields) {
    const { key, tenant: owner, resource, approval } = options;
    const isOwn = owner != null && owner !== SHARED && owner !== tenant;
    if (isOwn && typeof owner !== "string" && typeof owner !== "function") {
      throw new Invalid(
        `The tenant of ${name} must be an argument's name, a function, tenant or SHARED.`,
      );
    }
    if (Array.isArray(key) && !key.length) throw new Invalid(`The key of ${name} is empty.`);
    this.#name = name;
    this.#key = typeof key === "function" ? (key as UserCode) : namesOf(`the key of ${name}`, key);
    this.#tenant = owner;
    this.#resource = resource == null ? undefined : functionOf(`The resource of ${name}`, resource);
    this.#approval = typeof approval === "function" ? (approval as UserCode) : undefined;
    this.declared = {
      key: key != null,
      secret: namesOf(`the secret of ${name}`, options.secret),
      tenant: isOwn ? "own" : owner === SHARED ? "shared" : null,
    };
    const isComputed = this.#resource || (isOwn && typeof owner === "function");
    this.fixed =
      isComputed || !Array.isArray(this.#key)
        ? null
        : [...this.#key, ...(typeof owner === "string" ? [owner] : [])];
  }

  /** A tenant's function also gets `context`, which is a framework's. */
  of(given: unknown, context?: unknown): Fields & { args: Args } {
    const name = this.#name;
    if (given !== undefined && !isPlain(given)) {
      throw new Invalid(`${name} takes one plain object, with its arguments by name.`);
    }
    const args = toJson(given ?? {}, `The arguments of ${name}`, true) as Args;
    // Each function gets a copy, so that none can change what is sent.
    const copy = () => structuredClone(args);
    const resource = this.#resource && textOf(`The resource of ${name}`, this.#resource(copy()));
    const approval = this.#approval?.(copy());
    if (this.#approval && typeof approval !== "boolean") {
      throw new Invalid(`The approval rule of ${name} must return true or false, at once.`);
    }
    const [key, owner] = [this.#keyOf(copy), this.#ownerOf(copy, context)];
    return { name, args, key, owner, resource, approval };
  }

  #keyOf(args: () => Args): Json | undefined {
    if (!this.declared.key) return undefined;
    const key = this.#key;
    const made = Array.isArray(key) ? pick(args(), key) : key(args());
    const parts: unknown[] = Array.isArray(made) ? made : [made];
    const missing = parts.findIndex((part) => part == null);
    if (missing >= 0) {
      const part = Array.isArray(key) ? key[missing] : "a part of what its function returned";
      throw new Invalid(`The key of ${this.#name} is incomplete: ${part} is ${parts[missing]}.`);
    }
    return toJson(parts, `The key of ${this.#name}`, true);
  }

  #ownerOf(args: () => Args, context: unknown): string | undefined {
    const owner = this.#tenant;
    if (owner === tenant && scope.getStore()?.tenant === undefined) {
      throw new Invalid(`${this.#name} needs a tenant. Call it inside tenant(name, ...).`);
    }
    if (this.declared.tenant !== "own") return undefined;
    const name = typeof owner === "string" ? args()[owner] : (owner as UserCode)(args(), context);
    return tenantName(`The tenant of ${this.#name}`, name);
  }
}

function pick(args: Args, names: string[]): unknown[] {
  return names.map((name) => (Object.hasOwn(args, name) ? args[name] : undefined));
}
