/** The messages of docs/session-protocol.md that this package reads. */

import type { Json } from "./types.js";
import type { Fields } from "./values.js";

/** What the agent's code threw. */
export interface Report {
  types?: string[];
  message?: string;
  stack?: string;
  verdict?: "refused" | "not_sent";
  stored?: boolean;
  retry_after?: number;
  code?: string;
  status?: number;
  own?: boolean;
  nature?: "deliberate" | "bug" | "passing";
  cause?: Report;
  errors?: Report[];
  data?: { listed?: string; fields?: Record<string, Json>; thrown?: Json };
}

/** The `error` of an answer. */
export interface Failure extends Fields {
  type: string;
  message: string;
  report?: Report;
  cause?: Failure | null;
}

/** How an order's code has ended. */
export interface Outcome {
  value?: Json;
  unstorable?: string;
  special?: string;
  error?: Report | { id: number };
  unseen?: number[];
  suspend?: boolean;
}

interface Ordered {
  order: number;
  tenant?: string | null;
  for?: number | null;
}

export interface ToolOrder extends Ordered {
  op: "tool";
  name: string;
  role: string;
  hook: string;
  args: Record<string, Json>;
  result?: Json;
  current: Fields;
  timeout?: number | null;
  start_within?: number | null;
  attempt?: Json;
}

export type OrderMessage =
  | ToolOrder
  | (Ordered & { op: "run"; name: string; args: Json })
  | (Ordered & { op: "step" | "block" })
  | (Ordered & { op: "check"; name: string; check: string; args: Json; staged: Json })
  | (Ordered & { op: "handle"; name: string; message: Json });

export interface Answered {
  op: "answer";
  id: number;
  value?: Json;
  error?: Failure | null;
  receipt?: string;
}

export type Incoming =
  | OrderMessage
  | Answered
  | { op: "abort" | "drop"; order: number }
  | { op: "probe"; probe: number; order: number };
