// The address says what is in view, so that it can be shared.

/** @import { Actions } from "./actions.js" */
/** @import { Model } from "./model.js" */
import { TOKEN } from "./connection.js";

const WRITE_MS = 400; // browsers refuse more frequent changes

/** Moves it from the address to the tab's storage, where the agent's form finds it on a reload. */
function hideToken() {
  const url = new URL(location.href);
  url.searchParams.delete("token");
  history.replaceState(null, "", url);
  if (TOKEN) sessionStorage.setItem(`token ${new URL(".", url).pathname}`, TOKEN);
}

export class Link {
  /** What the address has asked for, until it can be shown. @type {URLSearchParams | null} */
  #asked = new URLSearchParams(location.hash.slice(1));
  /** @type {string | null} */
  #pid = null;
  /** @type {string[] | null} */
  #span = null;
  #dueMs = 0;
  #model;
  #actions;

  /** @param {Model} model @param {Actions} actions */
  constructor(model, actions) {
    this.#model = model;
    this.#actions = actions;
    hideToken();
    // A frame can rewrite the address before its event comes, so `location` may no longer have it.
    addEventListener(
      "hashchange",
      ({ newURL }) => (this.#asked = new URLSearchParams(new URL(newURL).hash.slice(1))),
    );
  }

  /** @param {number} nowMs */
  update(nowMs) {
    const { camera, epoch, history: stored, processes, focus, hello } = this.#model;
    if (this.#asked) this.#follow(this.#asked);
    if (hello?.only_store && stored && camera.following) this.#actions.showAll();
    const named = this.#pid && processes.find((one) => `${one.host}:${one.pid}` === this.#pid);
    if (named) (this.#actions.showProcess(named.key), (this.#pid = null));
    const [start_ns, end_ns, pid] = this.#span ?? [];
    const owner = this.#span && processes.find((one) => `${one.pid}` === pid);
    if (owner) (this.#actions.goToSpan(owner.key, start_ns, end_ns), (this.#span = null));
    if (this.#asked || nowMs < this.#dueMs) return;
    this.#dueMs = nowMs + WRITE_MS;
    const [from, to] = [camera.start, camera.end].map((time) => `${epoch.absolute(time)}`);
    const process = this.#pid ?? (focus && `${focus.host}:${focus.pid}`);
    const fields = new URLSearchParams({ from, to, ...(process && { process }) });
    const hash = camera.following ? "" : `#${fields}`;
    if (hash !== location.hash)
      history.replaceState(null, "", location.pathname + location.search + hash);
  }

  /** @param {URLSearchParams} asked */
  #follow(asked) {
    const { camera, epoch, hello, history: stored } = this.#model;
    // As an exemplar names a span: its start, its end and its pid.
    const span = asked.get("span")?.split("-");
    const [start_ns = "", end_ns = ""] =
      span ?? ["from", "to"].map((name) => asked.get(name) ?? "");
    if ([start_ns, end_ns].every((one) => /^-?\d{1,19}$/.test(one))) {
      const stretch = epoch.stretch({ start_ns, end_ns });
      const isHeld = camera.held && stretch.end >= camera.held.start;
      if (!camera.reach || (hello?.has_store && !stored && !isHeld)) return;
      this.#actions.show(stretch, 0);
      this.#pid = asked.get("process");
      this.#span = span ?? null;
    }
    this.#asked = null;
  }
}
