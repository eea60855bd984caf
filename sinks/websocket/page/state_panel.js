// The state of the session: the header's badges, notices, events and health.

/** @import { Actions } from "./actions.js" */
/** @import { Connection } from "./connection.js" */
/** @import { Model } from "./model.js" */
import { element, facts, fill, link, make, offer, show } from "./dom.js";
import { count, duration, lost, percent } from "./format.js";

const METADATA_CHARS = 120;
const EVENTS_SHOWN = 12;
const NO_END_NS = 2 ** 62;

/** Which detail of the store is shown, and whether there is more. @param {Model} model */
function detailOf({ details, focus, camera }) {
  const own = details.find((one) => one.process === focus?.key) ?? details.at(0);
  if (!own || camera.following) return "";
  if (own.detail === "exact") return "from the store: exact activities";
  if (own.detail === "partly_exact") return "from the store: exact activities in part";
  const more = own.exact?.length === 0 ? "no exact activities are left here" : "zoom in for more";
  return `from the store: ${own.detail === "steps" ? "steps" : "one value a minute"}; ${more}`;
}

/** A span that has not ended counts too. @param {Model} model */
const hasActivity = ({ status, scenes, camera }) =>
  status?.activities ||
  (camera.stored && !camera.following) ||
  [...scenes.values()].some((scene) => scene.lanes.size);

/** @param {Model} model @param {Connection} connection */
function stateOf(model, { state }) {
  const { status, hello, camera } = model;
  if (hello?.only_store && state === "open") return "stored";
  if (state === "refused") return "wrong token";
  if (status?.ended) return "ended";
  if (state !== "open") return state === "lost" ? "disconnected" : state;
  if (status?.paused) return "collection paused";
  if (!camera.reach || !hasActivity(model)) return "waiting for activity";
  if (!camera.following) return "paused";
  return hello?.live ? "live" : "replay";
}

/** @param {Model} model @param {Connection} connection */
function noticeOf({ status, processes, elsewhere, history }, { state }) {
  if (state === "refused") return "The agent refuses this page's token. Reload it to give another.";
  if (state === "lost")
    return status?.ended
      ? `The run has ended, so no more detail can be loaded. ${elsewhere} This page shows the next run on this port within seconds.`
      : "The agent cannot be reached. Trying again…";
  if (status?.paused)
    return "Collection is paused in the job. `kinestream resume` starts it again.";
  if (history?.notice) return history.notice;
  const own = processes.filter((one) => !one.helper && !one.ended);
  const why = own.find((one) => one.gpu_status && one.gpu_status !== "on")?.gpu_status;
  if (why) return `No GPU activity: ${why}.`;
  const isCpuOnly = own.length && status?.activities && !status.gpu_work;
  return isCpuOnly ? "No GPU activity so far. The CPU side is shown." : "";
}

/** @param {Model} model @param {Connection} connection */
export function showState(model, connection) {
  const { status, camera, processes, hello, history } = model;
  const state = stateOf(model, connection);
  show("state", state);
  element("state").dataset.state = state;
  show("detail", detailOf(model));
  element("health-section").hidden = Boolean(hello?.only_store);
  show("follow", status?.ended || hello?.only_store ? "" : camera.following ? "Pause" : "Follow");
  show("notice", noticeOf(model, connection));
  show("problem", model.problem);
  const waiting = connection.state === "open" && !hasActivity(model) && !hello?.only_store;
  show(
    "empty",
    waiting ? (status?.ended ? "Nothing was recorded." : "Waiting for the first activity…") : "",
  );
  element("simulated").hidden = !status?.simulated && !history?.simulated;
  const drops = (hello?.only_store ? history : status)?.dropped;
  const dropped = drops?.reduce((sum, drop) => sum + drop.count, 0);
  const hasUncounted = drops?.some((drop) => !drop.count);
  const counted = dropped ? `${hasUncounted ? "over " : ""}${count(dropped)} dropped` : "";
  show("dropped", counted || (hasUncounted ? "some dropped" : ""));
  const isThinned = hello?.only_store && history?.left_out.length;
  show("left-out", isThinned ? "some activities left out by plan" : "");
  const { hang } = model;
  const stuck = status?.stuck.find((one) => one.process !== hang?.process);
  const culprit = stuck
    ? `Rank ${stuck.rank} is stuck${stuck.line ? ` at ${stuck.line}` : ""}. `
    : "";
  const who = processes.length > 1 ? `Rank ${hang?.rank}` : "The job has";
  show("hang", hang ? `${culprit}${who} ${hang.text}` : "");
  document.title = `${hang ? "hung · " : ""}kinestream`;
}

/** @param {Model} model */
export function showHealth({ status, focus }) {
  if (!status) return;
  /** @type {[string, string][]} */
  const pairs = [["Activities", count(status.activities)]];
  if (status.gpu_work)
    pairs.push(["Linked to an op", `${percent(status.linked / status.gpu_work)} of GPU work`]);
  if (status.unobserved)
    pairs.push(["Op not observed", `${percent(status.unobserved / status.gpu_work)} of GPU work`]);
  const cost = status.costs.find((one) => one.process === focus?.key);
  if (cost) {
    const cupti = status.gpu_work ? ", not counting CUPTI" : "";
    pairs.push(["Cost to the job", `${percent(cost.overhead)} slower${cupti}`]);
    pairs.push(["Ops observed", `${percent(cost.op_coverage)} of the time`]);
  }
  pairs.push(["Lag", duration(status.lag_ns)]);
  if (status.gpu_work) pairs.push(["GPU lag", duration(status.gpu_lag_ns)]);
  const drops = status.dropped.map((one) => {
    const times = [one.start_ns, one.end_ns].map((ns) =>
      new Date(Number(ns) / 1e6).toLocaleString(),
    );
    const hasEnd = Number(one.end_ns) < NO_END_NS;
    const stretch = hasEnd ? [...new Set(times)].join(" to ") : `from ${times[0]} on`;
    const period = one.count ? "" : `, ${stretch}`;
    return `${lost(one)} (${one.stage}, ${one.reason}${period})`;
  });
  const cpu = status.cpu_share === null ? "" : `${percent(status.cpu_share)} of a core, `;
  pairs.push(["Dropped", drops.join("\n") || "nothing"]);
  const leftOut = status.left_out.map(
    (one) => `${count(one.count)} from ${one.stage === "store" ? "the store" : "Chrome traces"}`,
  );
  if (leftOut.length) pairs.push(["Left out by plan", leftOut.join("\n")]);
  pairs.push(["Agent's cost", `${cpu}${count(Math.round(status.memory_bytes / 1e6))} MB`]);
  fill("health", [facts(pairs)]);
}

/** A slow step is slow on all ranks. Each first, with how many more had it. @param {Model} model */
function withoutRepeats({ allIncidents, epoch }) {
  /** @type {Map<ShownIncident, number>} */
  const repeats = new Map();
  /** @type {ShownIncident | null} */
  let first = null;
  for (const one of allIncidents) {
    const isSame =
      first?.type === "slow_step" &&
      one.type === "slow_step" &&
      one.rank !== first.rank &&
      epoch.stretch(one).start < epoch.stretch(first).end;
    if (first && isSame) repeats.set(first, (repeats.get(first) ?? 0) + 1);
    else repeats.set((first = one), 0);
  }
  return repeats;
}

/** Of a slow or stuck span. Its text has none, since that goes to logs. @param {ShownIncident} incident */
function metadataOf({ details }) {
  const fields = Object.entries(details?.metadata ?? {})
    .map(([key, value]) => `${key}=${JSON.stringify(value)}`)
    .join(", ");
  return fields && ` (${fields.slice(0, METADATA_CHARS)}${fields[METADATA_CHARS] ? "…" : ""})`;
}

/** @param {Model} model @param {Actions} actions */
export function showEvents(model, actions) {
  const { epoch, processes, camera } = model;
  const repeats = withoutRepeats(model);
  const incidents = [...repeats.keys()];
  element("events-section").hidden = !incidents.length;
  const inView = incidents.filter((one) => {
    const { start, end } = epoch.stretch(one);
    return !camera.following && end >= camera.start && start <= camera.end;
  });
  const shown = new Set([...inView.slice(-EVENTS_SHOWN), ...incidents.toReversed()]);
  const chosen = new Set([...shown].slice(0, EVENTS_SHOWN));
  const today = epoch.date(epoch.local(`${BigInt(Date.now()) * 10n ** 6n}`));
  const events = incidents
    .filter((one) => chosen.has(one))
    .map((one) => {
      const more = repeats.get(one) ? ` and ${repeats.get(one)} more` : "";
      const rank =
        processes.length > 1 && one.type !== "straggler" ? `rank ${one.rank}${more}: ` : "";
      const start = epoch.local(one.start_ns);
      const day = epoch.date(start) === today ? "" : `${epoch.date(start)} `;
      const time = make("time", {}, day + epoch.clock(start));
      return make(
        "li",
        {},
        time,
        link(rank + one.text + metadataOf(one), () => actions.showIncident(one)),
      );
    });
  fill("events", events.reverse());
}

/** @param {Model} model */
export function showRuns({ history, epoch }) {
  const options = (history?.runs ?? []).map(({ run, start_ns, command }) => {
    const start = epoch.local(start_ns);
    return new Option(
      `run ${run} · ${epoch.date(start)} ${epoch.clock(start)} · ${command}`,
      `${run}`,
    );
  });
  offer("runs", options, history?.run);
}
