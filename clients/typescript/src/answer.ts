/** A promise that knows whether anybody has asked for its outcome. */
export class Answer<T = unknown> extends Promise<T> {
  isSeen = false;
  declare resolve: (value: T) => void;
  declare reject: (error: unknown) => void;

  static override get [Symbol.species]() {
    return Promise;
  }

  static pending<T>(): Answer<T> {
    const settlers = {};
    const answer = new Answer<T>((resolve, reject) => Object.assign(settlers, { resolve, reject }));
    return Object.assign(answer, settlers);
  }

  // biome-ignore lint/suspicious/noThenProperty: `await` calls it, since this is a subclass
  override then<A = T, B = never>(
    onValue?: ((value: T) => A | PromiseLike<A>) | null,
    onError?: ((error: unknown) => B | PromiseLike<B>) | null,
  ): Promise<A | B> {
    this.isSeen = true;
    return super.then(onValue, onError);
  }

  /** Its rejection will not end the process, even if nobody has asked for it by then. */
  silence(): void {
    super.then(undefined, () => {});
  }
}
