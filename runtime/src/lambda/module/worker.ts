// Runs one TypeScript derivation for flowc. `mod.rs` has the protocol.

type Method = { name: string; resource: unknown };
type Settings = { mark: string; methods: Method[]; config: unknown };
type StateUpdate = { updated: unknown; mergePatch?: boolean };
type Flushed = { published?: unknown[]; state?: StateUpdate; more?: boolean };

interface Derivation {
  flush(statePatches: unknown[]): Promise<Flushed | unknown[] | undefined>;
  startCommit(request: { runtimeCheckpoint: unknown }): { state?: StateUpdate } | undefined;
  reset(): Promise<void>;
}

type Constructor = new (open: unknown, config: unknown) => Derivation;

// A module may replace any of these.
const { stdin, stdout, exit } = Deno;
const { parse, stringify } = JSON;
const { rawJSON } = JSON as unknown as { rawJSON(text: string): unknown };

const ROOT = new URL("../", import.meta.url).href;
/** Among so few requests, each reply is written at once, so that a hang is put down to the right one. */
const FEW_REQUESTS = 32;
const MOST_MILLISECONDS_HELD = 100;

/** The floats of the last input that look like integers past 53 bits. They may be passed on. */
const given = new Set<number>();

/** The first test is much the quicker. */
function mayHaveLongInteger(text: string): boolean {
  return /\d{16}/.test(text) && /(^|[:,[])-?\d{16}/.test(text);
}

function isPast53Bits(value: unknown): value is number {
  return Number.isInteger(value) && !Number.isSafeInteger(value);
}

/** An integer that a number cannot hold becomes a BigInt. */
function read(text: string): unknown {
  if (given.size > 0) given.clear();
  if (!mayHaveLongInteger(text) && !text.includes("e+")) return parse(text);
  return parse(text, (_name: string, value: unknown, written?: { source?: string }) => {
    if (!isPast53Bits(value)) return value;
    if (/^-?\d+$/.test(written?.source ?? "")) return BigInt(written?.source ?? "");
    given.add(value);
    return value;
  });
}

function exactly(name: string, value: unknown): unknown {
  if (typeof value === "bigint") return rawJSON(value.toString());
  if (!isPast53Bits(value) || Math.abs(value) >= 1e21) return value;
  if (given.has(value)) return rawJSON(value.toExponential());
  throw new RangeError(
    `\`${name}\` is ${value}, which is past 53 bits and may have lost digits; use a BigInt`,
  );
}

function write(value: unknown): string {
  try {
    const text = stringify(value);
    if (!mayHaveLongInteger(text)) return text;
  } catch {
    // It has a BigInt, or else will fail again below.
  }
  return stringify(value, exactly);
}

/** The stack trace, without the worker's own frames or Deno's. */
function describe(error: unknown): string {
  const lines = (error instanceof Error ? error.stack ?? String(error) : Deno.inspect(error)).split(
    "\n",
  );
  const isOwn = (line: string) =>
    /^\s+at /.test(line) && /flow_generated\/(worker|main)\.ts|\bext:|<anonymous>\)/.test(line);
  const trace = lines.filter((line) => !isOwn(line)).join("\n").replaceAll(ROOT, "");
  return error instanceof Error && error.cause
    ? `${trace}\nCaused by ${describe(error.cause)}`
    : trace;
}

class Session {
  #derivation?: Derivation;
  #methods: ((read: unknown) => unknown)[] = [];

  constructor(readonly subclass: Constructor, readonly settings: Settings) {}

  /** The generated class, at the end of the chain, has methods that do nothing. */
  keepsState(): boolean {
    const owners = [];
    for (let each = this.subclass.prototype; each; each = Object.getPrototypeOf(each)) {
      if (Object.hasOwn(each, "flush") || Object.hasOwn(each, "startCommit")) owners.push(each);
    }
    return owners.some((each) => !Object.hasOwn(each.constructor, "isGenerated"));
  }

  read(request: string): string {
    const start = request.indexOf(" ") + 1, end = request.indexOf(" ", start);
    const transform = Number(request.slice(start, end));
    const published = this.#methods[transform]({ transform, doc: read(request.slice(end + 1)) });
    if (!Array.isArray(published)) {
      const name = this.settings.methods[transform].name;
      throw new TypeError(`${name} must return an array of documents, and cannot be async`);
    }
    return write(published);
  }

  async open(state: unknown) {
    await this.reset();
    const resources = this.settings.methods.map(({ resource }) => resource ?? {});
    const range = { keyEnd: 0xffffffff, rClockEnd: 0xffffffff };
    const derivation = this.#derivation = new this.subclass(
      { state, range, resources },
      this.settings.config,
    );
    this.#methods = this.settings.methods.map(({ name }) => {
      const method = Reflect.get(derivation, name);
      if (typeof method !== "function") throw new TypeError(`Derivation has no method ${name}`);
      return method.bind(derivation);
    });
  }

  async commit(): Promise<string> {
    const flushed: string[] = [], updates: StateUpdate[] = [];
    for (let patches: unknown[] = [], more = true; more;) {
      const result = await this.#derivation?.flush(patches) ?? {};
      const round = Array.isArray(result) ? { published: result } : result;
      round.published?.forEach((document) => flushed.push(write(document)));
      // It is copied, since the next round may change it.
      const own = round.state ? [structuredClone(round.state)] : [];
      updates.push(...own);
      [patches, more] = [own.map(({ updated }) => updated), round.more ?? false];
    }
    const started = await this.#derivation?.startCommit({ runtimeCheckpoint: {} });
    updates.push(...(started?.state ? [started.state] : []));
    const changes = updates.map((each) => ({
      updated: each.updated ?? null,
      merge_patch: !!each.mergePatch,
    }));
    return `{"flushed":[${flushed.join(",")}],"updates":${write(changes)}}`;
  }

  async reset() {
    await this.#derivation?.reset();
  }
}

/** The lines of the standard input, as many at a time as have come. */
async function* requests(): AsyncGenerator<string[]> {
  const buffer = new Uint8Array(1 << 18), decoder = new TextDecoder();
  let rest = "";
  for (let size; (size = await stdin.read(buffer)) !== null;) {
    const lines = decoder.decode(buffer.subarray(0, size), { stream: true }).split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop() ?? "";
    yield lines;
  }
}

class Replies {
  mark = "";
  #held = "";
  #since = 0;
  readonly #encoder = new TextEncoder();

  add(reply: string, mayHold: boolean) {
    if (this.#held === "") this.#since = Date.now();
    this.#held += `${this.mark}${reply}\n`;
    if (!mayHold || Date.now() - this.#since > MOST_MILLISECONDS_HELD) this.flush();
  }

  flush() {
    const bytes = this.#encoder.encode(this.#held);
    this.#held = "";
    for (let done = 0; done < bytes.length;) done += stdout.writeSync(bytes.subarray(done));
  }

  fail(error: unknown): never {
    this.add(`!${stringify(describe(error))}`, false);
    return exit(1);
  }
}

function attempt(session: Session, request: string): string {
  try {
    return session.read(request);
  } catch (error) {
    return stringify(describe(error));
  }
}

async function load(importModule: () => Promise<unknown>, settings: Settings): Promise<Session> {
  const subclass = Reflect.get(await importModule() as object, "Derivation");
  if (typeof subclass !== "function") {
    throw new TypeError("the module must have `export class Derivation extends IDerivation`");
  }
  return new Session(subclass, settings);
}

export async function serve(importModule: () => Promise<unknown>) {
  const replies = new Replies();
  let session!: Session, previous = "";
  addEventListener("unhandledrejection", (event) => replies.fail(event.reason));
  addEventListener("error", (event) => replies.fail(event.error));
  try {
    for await (const lines of requests()) {
      for (const request of lines) {
        if (request === "" && previous === "") exit(0);
        previous = request;
        let reply = "null";
        if (request.startsWith("read ")) reply = session.read(request);
        else if (request.startsWith("try ")) reply = attempt(session, request);
        else if (request === "") continue;
        else if (request === "commit") reply = await session.commit();
        else if (request === "reset") await session.reset();
        else if (request.startsWith("open ")) await session.open(read(request.slice(5)));
        else {
          const settings = read(request.slice(5)) as Settings;
          replies.mark = settings.mark;
          session = await load(importModule, settings);
          reply = String(session.keepsState());
        }
        replies.add(`+${reply}`, lines.length > FEW_REQUESTS);
      }
      replies.flush();
    }
  } catch (error) {
    replies.fail(error);
  }
  exit(0);
}
