// The WebSocket to the agent, which comes back by itself.

const FIRST_RETRY_MS = 500;
const LAST_RETRY_MS = 3000;
// The agent has put it on this file's address, spelled so that any reader gets it right.
export const TOKEN = new URL(import.meta.url).searchParams.get("token");

/** Relative, so that it works behind a proxy's prefix. @param {string} route */
export function urlOf(route) {
  const url = new URL(route, location.href);
  if (TOKEN) url.searchParams.set("token", TOKEN);
  return url;
}

export class Connection {
  /** @type {"connecting" | "open" | "lost" | "refused"} */
  state = "connecting";
  /** @type {WebSocket | null} */
  #socket = null;
  /** @type {Map<string, string>} */
  #standing = new Map();
  #retryMs = FIRST_RETRY_MS;
  #timer = 0;
  #handlers;
  #onChange;

  /** @param {Handlers} handlers @param {(type: string) => void} onChange */
  constructor(handlers, onChange) {
    this.#handlers = handlers;
    this.#onChange = onChange;
    // Whoever comes back to the tab may just have started the next run.
    addEventListener("focus", () => this.open());
  }

  open() {
    if (this.#socket) return;
    clearTimeout(this.#timer);
    const url = urlOf("view");
    url.protocol = url.protocol.replace("http", "ws");
    this.#socket = new WebSocket(url);
    this.#socket.onmessage = ({ data }) => {
      const message = JSON.parse(data);
      [this.state, this.#retryMs] = ["open", FIRST_RETRY_MS];
      this.#handlers[/** @type {keyof Messages} */ (message.type)]?.(message);
      this.#onChange(message.type);
    };
    this.#socket.onclose = () => {
      if (this.state === "open") this.state = "lost";
      else this.#askWhy();
      this.#socket = null;
      this.#standing.clear();
      this.#timer = setTimeout(() => this.open(), this.#retryMs);
      this.#retryMs = Math.min(2 * this.#retryMs, LAST_RETRY_MS);
      this.#onChange("status");
    };
  }

  /** A browser does not tell why a WebSocket was refused. */
  async #askWhy() {
    const reply = await fetch(urlOf("."), { method: "HEAD" }).catch(() => null);
    if (this.state !== "open") this.state = reply?.status === 401 ? "refused" : "lost";
    this.#onChange("status");
  }

  /** A socket is closing for a while before it says so. */
  get #isOpen() {
    return this.state === "open" && this.#socket?.readyState === WebSocket.OPEN;
  }

  /** @param {object} request */
  send(request) {
    if (this.#isOpen) this.#socket?.send(JSON.stringify(request));
  }

  /** Sends a request that stays in force, unless it is so already. @param {string} key @param {object} request */
  keep(key, request) {
    const text = JSON.stringify(request);
    if (!this.#isOpen || this.#standing.get(key) === text) return;
    this.#standing.set(key, text);
    this.#socket?.send(text);
  }
}
