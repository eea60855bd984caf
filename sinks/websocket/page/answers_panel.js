// The answers for the stretch in view: the time split, why the GPU is idle, and the ranks.

/** @import { Actions } from "./actions.js" */
/** @import { Model } from "./model.js" */
import { element, elided, fill, link, make, show } from "./dom.js";
import { count, duration, estimateNote, linesStretch, percent, processTitle } from "./format.js";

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

/** @param {Node | string} label @param {number} share @param {string} text @param {{label: string}[]} others */
function bar(label, share, text, others = []) {
  const row = make(
    "div",
    { className: "bar" },
    typeof label === "string" ? elided(label, others) : label,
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
        totals,
      ),
    );
  return sum ? [make("h3", {}, title), ...rows] : [];
}

/** Each cause, and under it the ops or annotations that it consists of. @param {Record<string, number>} causes @param {Cause[]} heaviest */
function whyIdle(causes, heaviest) {
  const sum = Object.values(causes).reduce((sum, ns) => sum + Number(ns), 0);
  const names = heaviest.map((one) => ({ label: one.name.slice(0, 200) }));
  const row = (/** @type {string} */ label, /** @type {number} */ ns) =>
    bar(label, ns / sum, `${duration(ns)} · ${percent(ns / sum)}`, names);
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

/** @param {string} title @param {Line[]} lines @param {number} least the whole is no less */
function lineBars(title, lines, least) {
  const whole = Math.max(least, sumOf(lines));
  const rows = lines
    .filter((one) => one.total_ns >= whole / 100)
    .map(({ label, file, line, innermost, total_ns }) => {
      const row = bar(label, total_ns / whole, `≈ ${duration(total_ns)}`, lines);
      row.title = `${file}:${line}`;
      return [row, ...(innermost ? [make("p", { className: "innermost" }, innermost.label)] : [])];
    });
  return rows.length ? [make("h3", {}, title), ...rows.flat()] : [];
}

/** @param {{total_ns: number}[]} totals */
const sumOf = (totals) => totals.reduce((sum, one) => sum + Number(one.total_ns), 0);

/** @param {DeviceSummary} summary @param {string} ofLines */
function describeDevice(summary, ofLines) {
  const { device, split_ns, idle_ns, idle, lines, classes, mean_launch_delay_ns: delay } = summary;
  const { busy, compute, communication, exposed_communication: exposed } = split_ns;
  const whole = Number(busy) + Number(split_ns.idle) + Number(summary.unknown_ns);
  if (!whole) return [];
  /** @type {[string, string, number][]} */
  const parts = [
    ["compute", "compute", compute],
    ["exposed", "communication", exposed],
    ["copy", "copies", busy - compute - exposed],
    ["idle", "idle", split_ns.idle],
    ["unknown", "unknown (no data)", summary.unknown_ns],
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
    ...lineBars(`Idle by line of code${ofLines}`, lines, split_ns.idle),
    ...bars("Kernel time by class", classes),
  ];
}

/** @param {Model} model */
export function showSummary({ summary, epoch, measured }) {
  const [own] = summary?.processes ?? [];
  if (!summary || !own) return (show("range", "In view"), fill("answers", []));
  const { start, end } = epoch.stretch(summary);
  const [from, to] = (summary.asked_ns ?? []).map((time) => epoch.local(time));
  const heading = measured ? `Measured: ${duration(measured.end - measured.start, 4)}` : "In view";
  const around = `Around the ${measured ? "measured stretch" : "view"}: ${duration(end - start)}`;
  show("range", summary.exact ? heading + (measured ? "" : `: ${duration(to - from)}`) : around);
  const what = own.devices.length
    ? "the GPU's first work to its last"
    : "the process's start to its end";
  const part = `The time split is for ${duration(end - start)} of it: from ${what} so far.`;
  const notes = [estimateNote(own.op_coverage), end - start < 0.97 * (to - from) ? part : ""];
  const ofLines = linesStretch(own.lines_ns, epoch);
  const parts = [
    ...notes.filter(Boolean).map((note) => make("p", { className: "note" }, note)),
    ...own.devices.flatMap((one) => describeDevice(one, ofLines)),
    ...bars("The main thread's time", own.main_thread),
    ...lineBars(`By line of code${ofLines}`, own.lines, sumOf(own.main_thread)),
    ...lineBars(
      `Waiting for data, in workers${ofLines}`,
      own.worker_lines,
      sumOf(own.worker_lines),
    ),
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
export function showRanks({ status, focus, history }, actions) {
  const job = [...(status?.jobs ?? []), ...(history?.jobs ?? [])].find(
    (one) => one.job === focus?.job,
  );
  element("ranks-section").hidden = !job || job.ranks < 2;
  if (!job) return;
  const toRank = (/** @type {number} */ rank, /** @type {string} */ text) =>
    link(text, () => actions.showRank(rank));
  const verdicts = job.stragglers.map((one) =>
    make("p", { className: "alarm" }, toRank(one.rank, one.text)),
  );
  const calm = job.in_step
    ? job.matched < FEWEST_COLLECTIVES || job.has_suspect
      ? "No verdict yet:"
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
  const order = make(
    "p",
    { className: "note" },
    "The top rank is the one that the others wait for most.",
  );
  fill("ranks", [
    ...verdicts,
    make("p", { className: "note" }, `${verdicts.length || !job.matched ? "" : calm} ${matched}`),
    ...(job.matched ? [make("h3", {}, "Time spent waiting for the others"), order, ...rows] : []),
  ]);
}
