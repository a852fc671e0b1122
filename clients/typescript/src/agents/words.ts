/** What a model is told by the adapters themselves. The site words the rest. */

export const MARK = "[Onceward] ";

export const REPEAT = "onceward_allow_repeat";
export const REPEAT_DESCRIPTION =
  "Lets a call be sent a second time, after Onceward has turned it back as a repeat. Use it only " +
  "if the user wants the action done once more, or you have found out that it did not happen.";
export const REPEAT_SCHEMA = {
  type: "object" as const,
  properties: { effect_id: { type: "string" as const, description: "As Onceward has named it." } },
  required: ["effect_id" as const],
  additionalProperties: false as const,
};

export const NOT_SENT = `${MARK}This call was not sent, since the run has stopped at another.`;
