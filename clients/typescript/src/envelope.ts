/** Seals a request, and verifies its reply, as docs/wire-format.md lays down. */

import { createHmac, randomUUID, timingSafeEqual } from "node:crypto";
import type { Credential } from "./credential.js";
import type { Fields } from "./values.js";

const SEALED = [
  "event_id",
  "effect_id",
  "log_id",
  "producer_id",
  "schema_version",
  "session_epoch",
  "destination",
  "route_status",
  "issued_at",
  "payload",
];

export function sealOf(credential: Credential, previous: string, envelope: Fields): string {
  const version = `v${credential.keyVersion}`;
  const parts = [version, previous, ...SEALED.map((name) => envelope[name])];
  const mac = createHmac("sha256", credential.key).update(parts.join("\0")).digest("hex");
  return `${version}:${mac}`;
}

export function sealed(credential: Credential, route: string, payload: string) {
  const envelope = {
    event_id: randomUUID(),
    effect_id: "",
    log_id: 1,
    producer_id: credential.producer,
    schema_version: 1,
    session_epoch: 0,
    destination: "",
    route_status: route,
    issued_at: Date.now() * 1000,
    payload,
  };
  return { ...envelope, payload_digest: sealOf(credential, credential.ledger, envelope) };
}

export function verifies(credential: Credential, previous: string, envelope: Fields): boolean {
  // With a NUL in a field, other fields could make the same bytes.
  const isSound = (field: unknown) =>
    typeof field === "string" ? !field.includes("\0") : Number.isSafeInteger(field);
  if (![...SEALED, "payload_digest"].every((name) => isSound(envelope[name]))) return false;
  const expected = Buffer.from(sealOf(credential, previous, envelope));
  const given = Buffer.from(String(envelope.payload_digest));
  return expected.length === given.length && timingSafeEqual(expected, given);
}
