/** Returned by a lookup or a void: the provider has no such effect. */
export const ABSENT: unique symbol = Symbol.for("onceward.absent");
/** The provider has accepted the request, and has yet to carry it out. */
export const PENDING: unique symbol = Symbol.for("onceward.pending");
/** Only a part of the effect happened. */
export const PARTIAL: unique symbol = Symbol.for("onceward.partial");
/** As a `tenant`: one key is one effect, whoever asks for it. */
export const SHARED: unique symbol = Symbol.for("onceward.shared");
