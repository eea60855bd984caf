// How the ranks of a job compare: the verdict, what each costs, and one step's critical path.

/** @import { Actions } from "./actions.js" */
/** @import { Model } from "./model.js" */
import { bar } from "./answers_panel.js";
import { element, fill, link, make, note } from "./dom.js";
import { count, duration, percent } from "./format.js";

const RANKS_SHOWN = 8;
const NUMBERED_CELLS = 8; // in a row, beyond which they are too small for text
const FULL_COST = 0.1; // of the step; less than this is never the strongest colour

/** A row for each stage. @param {JobSummary} job @param {Actions} actions */
function grid({ layout, costs }, actions) {
  if (!layout || !costs.length) return [];
  const byRank = new Map(costs);
  const most = costs.reduce((most, [, cost]) => Math.max(most, cost), FULL_COST);
  const rows = layout.ranks.map((ranks, stage) => {
    const cells = ranks.map((rank) => {
      const cost = byRank.get(rank) ?? 0;
      const title = `rank ${rank} costs ${percent(cost)} of the step`;
      const text = layout.replicas > NUMBERED_CELLS ? "" : `${rank}`;
      const onclick = () => actions.showRank(rank);
      const cell = make("button", { title, ariaLabel: title, onclick }, text);
      cell.style.setProperty("--cost", `${(100 * cost) / most}%`);
      return cell;
    });
    const className = layout.replicas > NUMBERED_CELLS ? "cells small" : "cells";
    const label = layout.stages > 1 ? `stage ${stage}` : "";
    return [make("span", {}, label), make("div", { className }, ...cells)];
  });
  return [
    make("h3", {}, "What each rank costs the job"),
    make("div", { id: "rank-grid" }, ...rows.flat()),
  ];
}

/** A row for each rank that it passes through. @param {Replay} replay @param {Actions} actions */
function criticalPath({ critical_path: path }, actions) {
  const whole = path.reduce((sum, [, , time]) => sum + Number(time), 0);
  /** @type {Map<number, HTMLElement>} */
  const lanes = new Map();
  let before = 0;
  for (const [rank, kind, time] of path) {
    const lane = lanes.get(rank) ?? make("div", { className: "lane" });
    const piece = make("i", { className: kind, title: `${kind}: ${duration(time)}` });
    piece.style.left = `${(100 * before) / whole}%`;
    piece.style.width = `${(100 * Number(time)) / whole}%`;
    lanes.set(rank, lane).get(rank)?.append(piece);
    before += Number(time);
  }
  const rows = [...lanes]
    .sort(([one], [other]) => one - other)
    .flatMap(([rank, lane]) => [link(`rank ${rank}`, () => actions.showRank(rank)), lane]);
  const key = ["work", "transfer"].map((className) =>
    make("span", {}, make("i", { className }), className),
  );
  return path.length
    ? [
        make("h3", {}, `The critical path of one step: ${duration(whole)}`),
        make("div", { id: "critical-path" }, ...rows),
        make("div", { className: "legend" }, ...key),
      ]
    : [];
}

/** With no replay, this is all that is known. @param {JobSummary} job @param {Actions} actions */
function waits({ waited_ns }, actions) {
  const ranks = waited_ns
    .map(([rank, ns]) => ({ rank: Number(rank), ns: Number(ns) }))
    .sort((a, b) => a.ns - b.ns);
  const most = ranks.at(-1)?.ns || 1;
  const rows = ranks.slice(0, RANKS_SHOWN).map(({ rank, ns }) => {
    const label = link(`rank ${rank}`, () => actions.showRank(rank));
    return bar(label, ns / most, duration(ns));
  });
  return [make("h3", {}, "Time spent waiting for the others"), ...rows];
}

/** @param {Model} model @param {Actions} actions */
export function showRanks({ status, focus, history }, actions) {
  const job = [...(status?.jobs ?? []), ...(history?.jobs ?? [])].find(
    (one) => one.job === focus?.job,
  );
  element("ranks-section").hidden = !job || job.ranks < 2;
  if (!job) return;
  const { replay, verdict, imbalance } = job;
  const named = job.stragglers[0]?.rank ?? replay.causes[0]?.ranks[0];
  const sentence = `${verdict[0].toUpperCase()}${verdict.slice(1)}.`;
  const inferred = job.inferred ? ", inferred from issue order" : "";
  const notes = [
    imbalance ? `Steps take ${imbalance.toFixed(2)}× as long as with all work even.` : "",
    imbalance ? `${count(replay.steps)} steps were replayed.` : "",
    job.matched
      ? `${count(job.matched)} collectives matched on ${job.ranks} ranks${inferred}.`
      : "",
    job.lacks_sequence ? "Exact matching of NCCL calls needs torch 2.13." : "",
  ];
  const toRank = () => actions.showRank(named);
  fill("ranks", [
    named === undefined
      ? note(sentence)
      : make("p", { className: "alarm" }, link(sentence, toRank)),
    note(notes.filter(Boolean).join(" ")),
    ...grid(job, actions),
    ...criticalPath(replay, actions),
    ...(job.matched && !imbalance ? waits(job, actions) : []),
  ]);
}
