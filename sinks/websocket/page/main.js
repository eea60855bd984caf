// Connects to the agent and keeps the page up to date.

import { decode } from "./msgpack.js";
import { showHeader, showTooltip, showTop } from "./panels.js";
import { Store } from "./store.js";
import { Timeline } from "./timeline.js";
import { View, attachControls } from "./view.js";

const RECONNECT_MS = 1000;
const TABLE_MS = 500;

const timeline = new Timeline(document.getElementById("timeline"));
const view = new View();
let store = new Store([]);
let connection = "connecting";
let status = null;
let process = null;
let needsDrawing = true;
let needsTable = true;

const handlers = {
  hello(message) {
    store = new Store(message.kinds);
    connection = message.live ? "live" : "replay";
    view.following = true;
  },
  activities(message) {
    store.add(message);
    if (!message.process.helper) process = message.process;
  },
  gap: (message) => store.addGap(message),
  status: (message) => (status = message),
  end(message) {
    status = message;
    connection = "ended";
  },
};

function connect() {
  const url = new URL("ws", location.href);
  url.protocol = url.protocol.replace("http", "ws");
  url.searchParams.set("history", "1");
  const token = new URLSearchParams(location.search).get("token");
  if (token) url.searchParams.set("token", token);
  const socket = new WebSocket(url);
  socket.binaryType = "arraybuffer";
  socket.onmessage = ({ data }) => {
    const message = decode(data);
    handlers[message.type]?.(message);
    needsDrawing = true;
  };
  socket.onclose = () => {
    if (connection === "ended") return;
    connection = "disconnected";
    needsDrawing = true;
    setTimeout(connect, RECONNECT_MS);
  };
}

function state() {
  if (connection !== "live" && connection !== "replay") return connection;
  if (status?.paused) return "collection paused";
  if (!store.groups.size) return "waiting for activity";
  return view.following ? connection : "paused";
}

function frame() {
  requestAnimationFrame(frame);
  if (!view.follow(store) && !needsDrawing) return;
  needsDrawing = false;
  needsTable = true;
  timeline.draw(store, view);
  showHeader({ state: state(), status, process, following: view.following });
}

attachControls(
  view,
  timeline,
  () => connection === "ended",
  () => (needsDrawing = true),
);
timeline.canvas.addEventListener("pointermove", (event) => {
  showTooltip(
    event.buttons ? null : timeline.spanAt(event.offsetX, event.offsetY),
    event.clientX,
    event.clientY,
  );
});
timeline.canvas.addEventListener("pointerleave", () => showTooltip(null));
setInterval(() => {
  if (needsTable) showTop(store, view);
  needsTable = false;
}, TABLE_MS);
connect();
frame();
