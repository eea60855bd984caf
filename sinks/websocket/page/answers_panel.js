// The answers for the stretch in view: the time split, why the GPU is idle, and the ranks.

/** @import { Actions } from "./actions.js" */
/** @import { Model } from "./model.js" */
import { element, elided, fill, link, make, show } from "./dom.js";
import { count, duration, estimateNote, percent, processTitle } from "./format.js";

const RANKS_SHOWN = 8;
const FEWEST_COLLECTIVES = 12;
/** @type {Record<string, string>} */
const CAUSES = {
  data_loading: "data loading",
  gc: "garbage collection",
  compilation: "compilation",
  sync: "waiting in a sync",
  op: "CPU time in ops",
  collective: "a collective on the CPU",
  annotation: "Python in annotations",
  python: "plain Python",
  startup: "start-up",
  launch: "launch latency",
  not_observed: "ops not observed",
};

/** @param {Node | string} label @param {number} share @param {string} text */
function bar(label, share, text) {
  const row = make(
    "div",
    { className: "bar" },
    typeof label === "string" ? elided(label) : label,
    make("span", {}, text),
  );
  row.title = typeof label === "string" ? label : "";
  row.style.setProperty("--share", `${100 * share}%`);
  return row;
}

/** @param {string} title @param {Total[]} totals */
function bars(title, totals) {
  const sum = sumOf(totals);
  const rows = totals
    .filter((one) => one.total_ns >= sum / 1000)
    .map((one) =>
      bar(
        one.label,
        one.total_ns / sum,
        `${duration(one.total_ns)} · ${percent(one.total_ns / sum)}`,
      ),
    );
  return sum ? [make("h3", {}, title), ...rows] : [];
}

/** Each cause, and under it the ops or annotations that it consists of. @param {Record<string, number>} causes @param {Cause[]} heaviest */
function whyIdle(causes, heaviest) {
  const sum = Object.values(causes).reduce((sum, ns) => sum + Number(ns), 0);
  const row = (/** @type {string} */ label, /** @type {number} */ ns) =>
    bar(label, ns / sum, `${duration(ns)} · ${percent(ns / sum)}`);
  const rows = Object.entries(causes)
    .filter(([, ns]) => ns > sum / 1000)
    .sort(([, a], [, b]) => b - a)
    .flatMap(([cause, ns]) => {
      const own = heaviest.filter(
        (one) => one.cause === cause && one.name && one.total_ns > sum / 100,
      );
      const inner = own.map((one) => row(one.name.slice(0, 200), one.total_ns));
      for (const one of inner) one.classList.add("inner");
      return [row(CAUSES[cause] ?? cause, ns), ...inner];
    });
  return sum ? [make("h3", {}, "Why it is idle"), ...rows] : [];
}

/** @param {string} title @param {Line[]} lines @param {number} whole */
function lineBars(title, lines, whole) {
  const rows = lines
    .filter((one) => one.total_ns >= whole / 100)
    .map(({ label, file, line, innermost, total_ns }) => {
      const row = bar(label, total_ns / whole, `≈ ${duration(total_ns)}`);
      row.title = `${file}:${line}`;
      return [row, ...(innermost ? [make("p", { className: "innermost" }, innermost.label)] : [])];
    });
  return rows.length ? [make("h3", {}, title), ...rows.flat()] : [];
}

/** @param {{total_ns: number}[]} totals */
const sumOf = (totals) => totals.reduce((sum, one) => sum + Number(one.total_ns), 0);

/** @param {DeviceSummary} summary */
function describeDevice(summary) {
  const { device, split_ns, idle_ns, idle, lines, classes, mean_launch_delay_ns: delay } = summary;
  const { busy, compute, communication, exposed_communication: exposed } = split_ns;
  const whole = Number(busy) + Number(split_ns.idle);
  if (!whole) return [];
  /** @type {[string, string, number][]} */
  const parts = [
    ["compute", "compute", compute],
    ["exposed", "communication", exposed],
    ["copy", "copies", busy - compute - exposed],
    ["idle", "idle", split_ns.idle],
  ];
  const [split, legend] = ["split", "legend"].map((className) => make("div", { className }));
  for (const [className, words, ns] of parts.filter(([, , ns]) => ns > 0)) {
    split.appendChild(make("i", { className })).style.flexGrow = `${ns / whole}`;
    legend.append(make("span", {}, make("i", { className }), `${words} ${percent(ns / whole)}`));
  }
  const notes = [];
  if (communication)
    notes.push(`Compute hides ${percent(1 - exposed / communication)} of all communication.`);
  if (delay !== null) notes.push(`Work starts ${duration(delay)} after its launch, on average.`);
  return [
    make(
      "p",
      { className: "headline" },
      make("b", {}, percent(busy / whole)),
      ` busy on GPU ${device}`,
    ),
    split,
    legend,
    make("p", { className: "note" }, notes.join(" ")),
    ...whyIdle(idle_ns, idle),
    ...lineBars("Idle by line of code", lines, split_ns.idle),
    ...bars("Kernel time by class", classes),
  ];
}

/** @param {Finding} finding */
function describeFinding({ title, saving_ns, share, evidence, place, remedy }) {
  return make(
    "li",
    {},
    make("b", {}, title),
    `: up to ${duration(saving_ns)} · ${percent(share)}`,
    make("p", {}, `${place}: ${evidence}.`),
    make("p", { className: "note" }, remedy),
  );
}

/** @param {Model} model */
export function showSummary({ summary, epoch, measured }) {
  fill("findings", (summary?.findings ?? []).map(describeFinding));
  const [own] = summary?.processes ?? [];
  if (!summary || !own) return (show("range", "In view"), fill("answers", []));
  const { start, end } = epoch.stretch(summary);
  show(
    "range",
    summary.exact
      ? `${measured ? "Measured" : "In view"}: ${duration(end - start)}`
      : `Around the view: ${duration(end - start)}`,
  );
  const note = estimateNote(own.op_coverage);
  const parts = [
    ...(note ? [make("p", { className: "note" }, note)] : []),
    ...own.devices.flatMap(describeDevice),
    ...bars("The main thread's time", own.main_thread),
    ...lineBars("By line of code", own.lines, sumOf(own.main_thread)),
    ...lineBars("Waiting for data, in workers", own.worker_lines, sumOf(own.worker_lines)),
    ...(own.startup && !own.devices.length
      ? [make("p", { className: "note" }, `Start-up, left out: ${duration(own.startup.total_ns)}.`)]
      : []),
  ];
  fill("answers", parts);
}

/** @param {Model} model */
export function showChoice({ processes, focus }) {
  const choice = /** @type {HTMLSelectElement} */ (element("focus"));
  choice.hidden = processes.length < 2;
  const options = processes.map(
    (one) => new Option(`${processTitle(one, processes)} · pid ${one.pid}`, `${one.key}`),
  );
  choice.replaceChildren(...options);
  choice.value = `${focus?.key}`;
}

/** @param {Model} model @param {Actions} actions */
export function showRanks({ status, focus, processes, history }, actions) {
  const job = [...(status?.jobs ?? []), ...(history?.jobs ?? [])].find(
    (one) => one.job === focus?.job,
  );
  element("ranks-section").hidden = !job || job.ranks < 2;
  if (!job) return;
  const toRank = (/** @type {number} */ rank, /** @type {string} */ text) =>
    link(text, () => {
      const own = processes.find((one) => one.job === job.job && one.rank === rank && !one.helper);
      if (own) actions.showProcess(own.key);
    });
  const verdicts = job.stragglers.map((one) =>
    make("p", { className: "alarm" }, toRank(one.rank, one.text)),
  );
  const calm = job.in_step
    ? job.matched < FEWEST_COLLECTIVES
      ? "Too few for a verdict:"
      : "No rank holds the others up."
    : "No verdict until the ranks are in step again.";
  const inferred = job.inferred ? ", inferred from issue order" : "";
  const why = job.lacks_sequence ? " Exact matching of NCCL calls needs torch 2.13." : "";
  const matched = `${count(job.matched)} collectives matched on ${job.ranks} ranks${inferred}.${why}`;
  const waits = job.waited_ns
    .map(([rank, ns]) => ({ rank, ns: Number(ns) }))
    .sort((a, b) => a.ns - b.ns);
  const most = waits.at(-1)?.ns || 1;
  const rows = waits
    .slice(0, RANKS_SHOWN)
    .map(({ rank, ns }) => bar(toRank(rank, `rank ${rank}`), ns / most, duration(ns)));
  fill("ranks", [
    ...verdicts,
    make("p", { className: "note" }, `${verdicts.length || !job.matched ? "" : calm} ${matched}`),
    ...(job.matched ? [make("h3", {}, "Waiting for the others, least first"), ...rows] : []),
  ]);
}
