// Keeps a page's data current. An event only says that something has changed, and the data is then asked for
// again. So the dashboard has no rules of its own about jobs, and a missed event does no harm.

import { ApiError, OFFLINE, UNAUTHENTICATED, url } from "./api.js";
import { redraw } from "./dom.js";
import { ended } from "./session.js";

const TICK = 250;
const RETRY = 2000;
// After a slow answer, a source rests so many times as long, so that pages cannot keep the database busy.
const REST = 5;
const LONGEST_REST = 15_000;

/**
 * A page's `events` are the filters of its stream. Each of its `sources` has `load(signal, data)`,
 * and may have:
 *   pause  the least time between two loads, in milliseconds, or Infinity if events do not concern it
 *   every  the time after which it is loaded although no event has come
 *   when   a function of the data so far, which says whether it is wanted
 * The page is shown once the first source has loaded.
 */
export class Live {
  data = {};
  errors = {};
  paused = false;
  #page;
  #sources;
  #stream;
  #streamFailedAt = -Infinity;
  #stopped = new AbortController();
  #timer = setInterval(() => this.#tick(), TICK);

  constructor(page) {
    this.#page = page;
    const defaults = { pause: 1000, every: 15_000, loadedAt: -Infinity, took: 0, urgent: true };
    this.#sources = Object.entries(page.sources).map(([name, source]) => ({ ...defaults, ...source, name }));
    this.#tick();
  }

  get ready() {
    return !this.#sources.length || this.#sources[0].name in this.data;
  }

  get error() {
    return this.errors[this.#sources[0]?.name];
  }

  /** `live`, `polling` while the stream of events is not open, `paused`, or `disconnected`. */
  get status() {
    if (this.error?.code === OFFLINE || this.error?.code === "unavailable") return "disconnected";
    if (this.paused) return "paused";
    return this.#page.events && this.#streamFailedAt > 0 ? "polling" : "live";
  }

  get updatedAt() {
    return this.#sources[0]?.succeededAt;
  }

  /** Load everything now, as after an action. */
  refresh() {
    for (const source of this.#sources) source.urgent = true;
    this.#tick();
  }

  stop() {
    clearInterval(this.#timer);
    this.#stopped.abort();
    this.#stream?.close();
  }

  #tick() {
    if (this.#stopped.signal.aborted) return;
    // A browser has only six connections to a host, so a hidden tab must give up its stream.
    const watched = !document.hidden && !this.paused;
    if (!watched) this.#closeStream();
    else if (this.#page.events && !this.#stream && performance.now() > this.#streamFailedAt + RETRY)
      this.#listen();
    for (const source of this.#sources) {
      const wanted = !source.loading && (source.when?.(this.data) ?? true);
      if (wanted && (source.urgent || (watched && this.#due(source)))) this.#load(source);
    }
  }

  #due(source) {
    const age = performance.now() - source.loadedAt;
    if ([OFFLINE, "unavailable"].includes(this.errors[source.name]?.code)) return age > RETRY;
    const interval = source.stale ? Math.min(source.pause, source.every) : source.every;
    return age > Math.max(interval, Math.min(source.took * REST, LONGEST_REST));
  }

  async #load(source) {
    const began = performance.now();
    Object.assign(source, { loading: true, stale: false, urgent: false });
    try {
      this.data[source.name] = await source.load(this.#stopped.signal, this.data);
      delete this.errors[source.name];
      source.succeededAt = Date.now();
    } catch (error) {
      if (this.#stopped.signal.aborted) return;
      if (error.code === UNAUTHENTICATED) return ended();
      if (!(error instanceof ApiError)) reportError(error);
      this.errors[source.name] = error;
    }
    Object.assign(source, { loading: false, loadedAt: performance.now(), took: performance.now() - began });
    redraw();
    this.#tick();
  }

  #listen() {
    const outdate = () => this.#sources.forEach((source) => (source.stale = true));
    const stream = (this.#stream = new EventSource(url("/events", this.#page.events)));
    let opened = false;
    stream.onmessage = outdate;
    stream.onopen = () => {
      opened = true;
      this.#streamFailedAt = -Infinity;
      outdate(); // Something may have changed while there was no stream.
      redraw();
    };
    // The browser would resume by itself, but then it would be sent every event that it has missed.
    stream.onerror = () => {
      this.#closeStream();
      if (!opened) this.#streamFailedAt = performance.now();
      outdate();
      redraw();
    };
  }

  #closeStream() {
    this.#stream?.close();
    this.#stream = undefined;
  }
}
