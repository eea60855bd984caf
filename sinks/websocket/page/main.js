// Wires the page together, and draws at most once per animation frame.

import { Actions } from "./actions.js";
import { showChoice, showSummary } from "./answers_panel.js";
import { Connection } from "./connection.js";
import { showDetails } from "./details_panel.js";
import { element } from "./dom.js";
import { FindingsPanel } from "./findings_panel.js";
import { FlameGraph } from "./flame_graph.js";
import { Gestures } from "./gestures.js";
import { showGoodput } from "./goodput_panel.js";
import { HistoryStrip } from "./history_strip.js";
import { Keys } from "./keys.js";
import { Link } from "./link.js";
import { Model } from "./model.js";
import { showRanks } from "./ranks_panel.js";
import { Search } from "./search.js";
import { SidePanel } from "./side_panel.js";
import { SpansPanel } from "./spans_panel.js";
import { showEvents, showHealth, showRuns, showState } from "./state_panel.js";
import { Minimap, StepStrip } from "./strips.js";
import { attachTheme } from "./theme.js";
import { Timeline } from "./timeline.js";
import { TopTable } from "./top_table.js";
import { Subscriptions } from "./subscriptions.js";

const STRIPS_MS = 200; // between their drawings, while only time moves

/** What has changed since the last frame: a message's type, or `camera`. @type {Set<string>} */
const news = new Set(["status"]);
/** The same, since the panels were last filled. @type {Set<string>} */
const panelNews = new Set();
const changed = (/** @type {string} */ what) => void news.add(what);
const redraw = () => changed("camera");

const model = new Model();
const timeline = new Timeline(model, redraw);
const connection = new Connection(
  {
    hello(message) {
      if (model.hello && message.trace_id !== model.hello.trace_id)
        (timeline.layout.choices.clear(), search.clear());
      model.greet(message);
      for (const what of ["processes", "summary", "selection", "history"]) changed(what);
    },
    processes: (message) => model.setProcesses(message.processes),
    status: (message) => model.setStatus(message),
    history: (message) => model.setHistory(message),
    detail: (message) => (model.details = message.processes),
    incidents: (message) => (model.incidents = message.incidents),
    steps: (message) => model.setSteps(message),
    summary: (message) => (model.summary = message),
    frame: (message) => model.addFrame(message),
    selection(message) {
      if (`${message.place.start_ns}` === `${model.selection?.place.start_ns}`)
        model.selection = message;
      actions.takeSelection(message);
    },
    found(message) {
      if (message.text || message.table) search.take(message);
      else if (message.place) actions.goTo(message.place);
    },
    refused: (message) => (model.problem = `The agent refused a request: ${message.reason}.`),
  },
  changed,
);
const actions = new Actions(model, timeline, connection, changed);
const search = new Search(model, actions, connection, changed);
const gestures = new Gestures(model, timeline, actions, changed);
const flameGraph = new FlameGraph(model, () => changed("flame"));
const keys = new Keys(model, actions, flameGraph, search);
const subscriptions = new Subscriptions(model, timeline, connection);
const historyStrip = new HistoryStrip(model, actions, redraw);
const strips = [historyStrip, new Minimap(model, redraw), new StepStrip(model, actions, redraw)];
const link = new Link(model, actions);
const spans = new SpansPanel(model, actions);
const table = new TopTable(model, actions, search);
const findings = new FindingsPanel(model, actions);
const side = new SidePanel();

/** Each part of the page, after the news that concerns it. @type {[string[], () => void][]} */
const PANELS = [
  [
    ["status", "camera", "processes", "frame", "history", "detail"],
    () => showState(model, connection),
  ],
  [["status", "processes", "history"], () => (showHealth(model), showRanks(model, actions))],
  [["status", "processes", "history"], () => showGoodput(model)],
  [["processes"], () => showChoice(model)],
  [["incidents", "history", "summary"], () => showEvents(model, actions)],
  [["history"], () => showRuns(model)],
  [["summary"], () => (showSummary(model), spans.show())],
  [["hello"], () => table.makeTabs()],
  [["summary", "match"], () => table.show()],
  [["summary", "incidents", "status"], () => findings.show()],
  [["summary", "flame"], () => flameGraph.draw()],
  [["selection", "selected"], () => showDetails(model, actions)],
  [["selected"], () => element("side").scrollTo({ top: 0 })],
];
let [beforeMs, stripsDueMs] = [0, 0];

/** @param {number} nowMs */
function frame(nowMs) {
  requestAnimationFrame(frame);
  if (keys.advance(nowMs - beforeMs, gestures.x)) redraw();
  if (model.camera.advance(nowMs - beforeMs)) changed("time");
  beforeMs = nowMs;
  if (news.has("frame") || news.has("processes")) timeline.isLaidOut = false;
  if (news.has("frame")) actions.seek();
  if (news.size) {
    timeline.draw();
    const isOnlyTime = model.camera.following && !news.has("camera");
    if (!isOnlyTime || nowMs >= stripsDueMs) {
      for (const strip of strips) strip.draw();
      stripsDueMs = nowMs + STRIPS_MS;
    }
    for (const topic of news) panelNews.add(topic);
    news.clear();
  }
  if (panelNews.size && !side.isPressed) {
    for (const [topics, show] of PANELS) if (topics.some((topic) => panelNews.has(topic))) show();
    panelNews.clear();
  }
  link.update(nowMs);
  subscriptions.update(nowMs);
}

element("follow").onclick = () => actions.toggleFollowing();
element("download").onclick = () => actions.download();
element("problem").onclick = () => ((model.problem = ""), changed("status"));
element("deselect").onclick = () => actions.select(null);
element("hang").onclick = () => model.hang && actions.showIncident(model.hang);
element("runs").onchange = ({ target }) =>
  actions.showRun(Number(/** @type {HTMLSelectElement} */ (target).value));
element("focus").onchange = ({ target }) =>
  actions.showProcess(Number(/** @type {HTMLSelectElement} */ (target).value));
// A hidden tab gets no animation frames, and should get no data.
document.onvisibilitychange = () => subscriptions.update(performance.now() + 1000);
attachTheme(redraw);
connection.open();
requestAnimationFrame(frame);

/** For tests and the benchmark. */
export const app = { model, timeline, connection, historyStrip, flameGraph };
