/** A credential's file, read again whenever it changes, so that a new key needs no restart. */

import { accessSync, constants, existsSync, readFileSync, type Stats, statSync } from "node:fs";
import { homedir } from "node:os";
import { resolve } from "node:path";
import { Misconfigured } from "./errors.js";

export interface Credential {
  producer: string;
  ledger: string;
  keyVersion: number;
  key: Buffer;
}

/** JSON or a part of it, a bare key, or either in base64. */
const PASTED = /^[\s'"]*(\{|eyJ|ewo|ew0|77u\/)|"\s*:|[0-9a-fA-F]{64}|^[\s'"]*[\w+/-]{42,}==?/;

export class CredentialFile {
  readonly #path: string;
  #known?: { stamp: string; credential: Credential };

  constructor(path: string) {
    if (PASTED.test(path) && !existsSync(path)) {
      throw new Misconfigured(
        "The credential takes a path, and holds what looks like a secret itself, which is not " +
          "shown here. Save it in a file that only its owner can read, and give that file's path.",
      );
    }
    this.#path = resolve(path);
    this.current();
  }

  current(): Credential {
    try {
      const status = statSync(this.#path);
      const stamp = `${status.ino} ${status.ctimeMs} ${status.size} ${status.mode}`;
      if (this.#known?.stamp !== stamp) this.#known = { stamp, credential: this.#read(status) };
      return this.#known.credential;
    } catch (error) {
      if (error instanceof Misconfigured) throw error;
      const { code } = error as NodeJS.ErrnoException;
      throw new Misconfigured(`The credential ${this.#path} cannot be read: ${code}.`);
    }
  }

  #read(status: Stats): Credential {
    const path = this.#path;
    if (!status.isFile()) throw new Misconfigured(`The credential ${path} is not a file.`);
    if (isExposed(path, status)) {
      throw new Misconfigured(
        `Others can read or change the credential ${path}. Run \`chmod 600\` on it.`,
      );
    }
    const credential = parse(new TextDecoder().decode(readFileSync(path)));
    if (credential) return credential;
    throw new Misconfigured(
      `${path} is not a credential in JSON and UTF-8, as \`onceward producers add\` writes it.`,
    );
  }
}

function parse(text: string): Credential | undefined {
  try {
    const { format, producer, ledger, key_version: keyVersion, key } = JSON.parse(text);
    const isNamed = typeof producer === "string" && typeof ledger === "string";
    if (format === 1 && isNamed && Number.isInteger(keyVersion) && /^[0-9a-f]{64}$/i.test(key)) {
      return { producer, ledger, keyVersion, key: Buffer.from(key, "hex") };
    }
  } catch {
    // The parser's error would quote the key.
  }
  return undefined;
}

/** Root can hand a secret to another user only by letting a group, or all, read it. */
function isExposed(path: string, status: Stats): boolean {
  if (!process.geteuid) return false; // Windows has no such modes
  let closed = 0o066;
  if (status.uid === 0 && process.geteuid() !== 0) closed = 0o022;
  else if (status.uid === 0 && status.gid !== 0) closed = 0o026;
  return (status.mode & closed) !== 0 && !isMounted(path, status);
}

/** Whether it is on a read-only volume of its own, as a container's secrets are. */
function isMounted(path: string, status: Stats): boolean {
  try {
    accessSync(path, constants.W_OK);
    return false;
  } catch (error) {
    const home = statSync(existsSync(homedir()) ? homedir() : "/");
    return (error as NodeJS.ErrnoException).code === "EROFS" && status.dev !== home.dev;
  }
}
