export { App } from "./app.js";
export {
  Aborted,
  Conflict,
  Held,
  Invalid,
  Misconfigured,
  NotSent,
  OncewardError,
  Refused,
  Stale,
  TimeoutError,
  Unavailable,
  Unsafe,
} from "./errors.js";
export { ABSENT, PARTIAL, PENDING, SHARED } from "./markers.js";
export { current, tenant } from "./scope.js";
export type {
  AppOptions,
  Attempt,
  Block,
  Hold,
  Json,
  Message,
  Staged,
  Status,
  Stored,
  Tool,
  ToolOptions,
  Workflow,
  WorkflowOptions,
} from "./types.js";
