// All that the page knows, and how each message changes it.

import { Camera, FOLLOW_SPAN_NS } from "./camera.js";
import { Epoch } from "./epoch.js";
import { Scene } from "./scene.js";

const CLOCK_STEP_NS = 5e9;

export class Model {
  epoch = new Epoch();
  camera = new Camera();
  /** @type {HelloMessage | null} */
  hello = null;
  /** @type {StatusMessage | null} */
  status = null;
  /** @type {ShownProcess[]} */
  processes = [];
  /** @type {ShownIncident[]} */
  incidents = [];
  /** @type {Step[]} */
  steps = [];
  /** @type {SummaryMessage | null} */
  summary = null;
  /** Of the timeline, by process. @type {Map<number, Scene>} */
  scenes = new Map();
  /** Of the minimap. */
  outline = new Scene();
  /** @type {SelectionMessage | null} */
  selection = null;
  /** @type {Stretch | null} */
  measured = null;
  /** @type {Match} */
  match = { text: "", table: "" };
  /** The weight of the flame graph, while it is open. */
  flame = "";
  /** The process that the user has chosen for the panels. @type {number | null} */
  chosenKey = null;
  /** What went wrong with the user's last wish. */
  problem = "";
  /** @type {HistoryMessage | null} */
  history = null;
  /** Of the processes that are shown from the store. @type {Detail[]} */
  details = [];

  get isSearching() {
    return Boolean(this.match.text || this.match.table);
  }

  /** Where to look for what the agent no longer holds, as a sentence. */
  get elsewhere() {
    const { has_store, has_traces, only_store } = this.hello ?? {};
    if (has_traces) return "The trace files may have it.";
    if (only_store) return "";
    return has_store ? "`kinestream view` opens what the store has." : "The run wrote no files.";
  }

  /** The agent's, and those of the run in the store that it has not told. */
  get allIncidents() {
    const key = (/** @type {ShownIncident} */ one) => `${one.type} ${one.rank} ${one.start_ns}`;
    const all = [...(this.history?.incidents ?? []), ...this.incidents];
    const start = (/** @type {ShownIncident} */ one) => this.epoch.local(one.start_ns);
    const byKey = new Map(all.map((one) => [key(one), one]));
    // Its end says all that its beginning did.
    for (const one of all)
      if (one.type === "slowdown_ended") byKey.delete(key({ ...one, type: "slowdown" }));
    return [...byKey.values()].sort((a, b) => start(a) - start(b));
  }

  /** @param {HistoryMessage} history */
  setHistory(history) {
    const { camera, epoch } = this;
    if (!camera.reach) epoch.keepNear(history.to_ns);
    this.history = history;
    camera.stored = { start: epoch.local(history.first_ns), end: epoch.local(history.last_ns) };
  }

  /** The run that the strip shows, up to the present if it is going on. */
  get run() {
    const { history, epoch, camera } = this;
    if (!history) return null;
    const [start, end] = [epoch.local(history.from_ns), epoch.local(history.to_ns)];
    const isGoingOn = camera.held && camera.held.start <= end && camera.held.end > end;
    return { start, end: isGoingOn ? (camera.held?.end ?? end) : end };
  }

  /** One that is going on: that of a stuck rank, if it has one. */
  get hang() {
    const { hangs = [], stuck = [] } = this.status ?? {};
    return hangs.find((one) => one.process === stuck.at(0)?.process) ?? hangs.at(0);
  }

  /** The process that the panels, the steps and the minimap are about. */
  get focus() {
    const { processes, chosenKey } = this;
    return processes.find((one) => one.key === chosenKey) ?? processes.at(0);
  }

  /** @param {HelloMessage} hello */
  greet(hello) {
    if (hello.trace_id !== this.hello?.trace_id) {
      Object.assign(this, { status: null, processes: [], incidents: [], summary: null });
      Object.assign(this, { history: null, details: [], problem: "", chosenKey: null });
      this.#startOver();
    }
    this.hello = hello;
  }

  #startOver() {
    this.scenes.clear();
    Object.assign(this, { outline: new Scene(), steps: [], selection: null, measured: null });
    Object.assign(this.camera, { following: true, held: null, span: FOLLOW_SPAN_NS });
    this.camera.stored = null;
    if (this.history) this.setHistory(this.history);
  }

  /** @param {ShownProcess[]} processes */
  setProcesses(processes) {
    this.processes = processes;
    const keys = new Set(processes.map((one) => one.key));
    for (const key of this.scenes.keys()) if (!keys.has(key)) this.scenes.delete(key);
  }

  /** @param {StatusMessage} status */
  setStatus(status) {
    const { camera, epoch } = this;
    const hadEnded = this.status?.ended;
    this.status = status;
    if (status.now_ns === null || status.first_ns === null) return;
    if (epoch.keepNear(status.now_ns)) this.#startOver();
    const [start, now] = [epoch.local(status.first_ns), epoch.local(status.now_ns)];
    // Frames are more recent than this, unless the clock has stepped back.
    const known = camera.held?.end ?? -Infinity;
    const end = status.ended || known > now + CLOCK_STEP_NS ? now : Math.max(known, now);
    const isFirst = !camera.held;
    camera.held = { start: Math.min(start, end), end };
    if (status.ended && !hadEnded && camera.following) {
      if (isFirst || end - start < camera.span) camera.fit(camera.held, 0.01);
      else camera.moveTo(end - camera.span);
    }
  }

  /** @param {FrameMessage} frame */
  addFrame(frame) {
    const { camera, epoch } = this;
    if (!camera.reach) return;
    if (frame.view === "map") {
      if (camera.held && frame.process === this.focus?.key)
        this.outline.apply(frame, epoch, camera.held.start);
      return;
    }
    const scene = this.scenes.get(frame.process) ?? new Scene();
    this.scenes.set(frame.process, scene);
    scene.apply(frame, epoch, camera.following ? camera.start - camera.span / 4 : -Infinity);
    if (camera.held && this.processes.some((one) => one.key === frame.process && !one.ended))
      camera.held.end = Math.max(camera.held.end, scene.reached);
  }

  /** @param {StepsMessage} message */
  setSteps({ steps }) {
    this.steps = steps.map(([number, start_ns, length, busy, isSlow, time]) => {
      const start = this.epoch.local(start_ns);
      return {
        number,
        start,
        end: start + Number(length),
        busy: busy === null ? null : Number(busy),
        isSlow,
        time: Number(time),
      };
    });
  }
}
