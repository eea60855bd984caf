// The search box: the timeline highlights matches, and Enter steps through them.

/** @import { Actions } from "./actions.js" */
/** @import { Connection } from "./connection.js" */
/** @import { Model } from "./model.js" */
import { element, show } from "./dom.js";
import { count } from "./format.js";

const TYPING_MS = 200;

export class Search {
  #input = /** @type {HTMLInputElement} */ (element("search"));
  #timer = 0;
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
      this.#timer = setTimeout(() => this.highlight(this.#input.value), TYPING_MS);
    };
    this.#input.onkeydown = ({ key, shiftKey }) => {
      if (key === "Enter") this.#step(shiftKey);
      if (key === "Escape") (this.highlight(""), this.#input.blur());
    };
    element("previous").onclick = () => this.#step(true);
    element("next").onclick = () => this.#step(false);
  }

  /** @param {string} text */
  highlight(text) {
    clearTimeout(this.#timer);
    if (text !== this.#model.match) show("found", "");
    if (text !== this.#input.value) this.#input.value = text;
    this.#model.match = text;
    this.#changed("camera");
  }

  /** @param {boolean} backwards */
  #step(backwards) {
    this.highlight(this.#input.value);
    const { match, selection, camera, epoch } = this.#model;
    const after = selection?.place ?? {
      start_ns: `${epoch.absolute(backwards ? camera.end : camera.start)}`,
    };
    if (match) this.#connection.send({ type: "search", text: match, after, backwards });
  }

  /** @param {Messages["found"]} found */
  take({ text, index, place, count: all }) {
    if (text !== this.#model.match) return;
    show("found", index === null ? "no match" : `${count(index + 1)} of ${count(all)}`);
    if (place) this.#actions.goTo(place);
  }
}
