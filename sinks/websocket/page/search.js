// A search, or the calls of a table's row: the timeline highlights them, and Enter steps through.

/** @import { Actions } from "./actions.js" */
/** @import { Connection } from "./connection.js" */
/** @import { Model } from "./model.js" */
import { element, fill, show } from "./dom.js";
import { count } from "./format.js";
import { histogram } from "./histogram.js";

const TYPING_MS = 200;

export class Search {
  #input = /** @type {HTMLInputElement} */ (element("search"));
  #timer = 0;
  /** Where a row's calls are looked for, which stays while the view moves. @type {object} */
  #within = {};
  /** Whether the awaited answer is to be gone to, or only counted. */
  #isStepping = false;
  #model;
  #actions;
  #connection;
  #changed;

  /** @param {Model} model @param {Actions} actions @param {Connection} connection @param {(what: string) => void} changed */
  constructor(model, actions, connection, changed) {
    this.#model = model;
    this.#actions = actions;
    this.#connection = connection;
    this.#changed = changed;
    this.#input.oninput = () => {
      clearTimeout(this.#timer);
      show("found", "");
      this.#timer = setTimeout(() => this.#takeTyped(), TYPING_MS);
    };
    this.#input.onkeydown = ({ key, shiftKey }) => {
      if (key === "Enter") this.step(shiftKey);
      if (key === "Escape") (this.clear(), this.#input.blur());
    };
    element("previous").onclick = () => this.step(true);
    element("next").onclick = () => this.step(false);
  }

  clear() {
    this.#input.value = "";
    this.#highlight({ text: "", table: "" });
  }

  /** A second time, it clears. @param {string} table @param {NameRow} row */
  pickRow(table, { name, label }) {
    const { match, summary, focus } = this.#model;
    const text = name && label;
    if (!summary || !focus || (match.table === table && match.text === text)) return this.clear();
    this.#input.value = label;
    this.#highlight({ text, table });
    const [from, to] = (summary.asked_ns ?? [summary.start_ns, summary.end_ns]).map(BigInt);
    this.#within = { start_ns: `${from}`, span_ns: `${to - from || 1}`, processes: [focus.key] };
    this.#ask({});
  }

  #takeTyped() {
    const { text, table } = this.#model.match;
    if (this.#input.value !== (table ? text || "none" : text))
      this.#highlight({ text: this.#input.value, table: "" });
  }

  /** @param {Match} match */
  #highlight(match) {
    clearTimeout(this.#timer);
    show("found", "");
    fill("durations", []);
    [this.#model.match, this.#within, this.#isStepping] = [match, {}, false];
    this.#changed("camera");
    this.#changed("match");
  }

  /** @param {object} more */
  #ask(more) {
    this.#connection.send({ type: "search", ...this.#model.match, ...this.#within, ...more });
  }

  /** @param {boolean} backwards */
  step(backwards) {
    this.#takeTyped();
    const { isSearching, selection, camera, epoch } = this.#model;
    const after = selection?.place ?? {
      start_ns: `${epoch.absolute(backwards ? camera.end : camera.start)}`,
    };
    this.#isStepping = isSearching;
    if (isSearching) this.#ask({ after, backwards });
  }

  /** @param {FoundMessage} found */
  take({ text, table, index, place, count: all, buckets }) {
    const { match } = this.#model;
    if (text !== match.text || table !== match.table) return;
    if (buckets) fill("durations", histogram(text || "none", buckets, this.#actions));
    if (index === null) return show("found", table ? "its calls are no longer held" : "no match");
    if (!this.#isStepping) return show("found", `${count(all)} call${all > 1 ? "s" : ""}`);
    show("found", `${count(index + 1)} of ${count(all)}`);
    if (place) this.#actions.goTo(place);
  }
}
