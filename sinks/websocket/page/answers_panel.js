// The answers for the stretch in view: the time split, and why the GPU is idle.

/** @import { Model } from "./model.js" */
import { elided, fill, make, note, offer, show } from "./dom.js";
import { duration, estimateNote, linesStretch, percent, processTitle } from "./format.js";

/** @param {Node | string} label @param {number} share @param {string} text @param {{label: string}[]} others */
export function bar(label, share, text, others = []) {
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

/** @param {Time[]} times */
const sum = (times) => times.map(Number).reduce((sum, ns) => sum + ns, 0);

/** @param {{total_ns: Time}[]} totals */
const sumOf = (totals) => sum(totals.map((total) => total.total_ns));

/** @param {string} label @param {Time} time @param {number} whole @param {{label: string}[]} others */
function timeBar(label, time, whole, others) {
  const share = Number(time) / whole;
  return bar(label, share, `${duration(time)} · ${percent(share)}`, others);
}

/** @param {string} title @param {{label: string, total_ns: Time}[]} totals */
function bars(title, totals) {
  const whole = sumOf(totals);
  const rows = totals
    .filter(({ total_ns }) => Number(total_ns) >= whole / 1000)
    .map(({ label, total_ns }) => timeBar(label, total_ns, whole, totals));
  return whole ? [make("h3", {}, title), ...rows] : [];
}

/** @param {StepFigures} steps */
const phasesOf = ({ phases_ns }) =>
  Object.entries(phases_ns ?? {}).map(([label, total_ns]) => ({ label, total_ns }));

/** Each cause, and under it the ops or annotations that it consists of. @param {DeviceTimes} device @param {Record<string, string>} words */
function whyIdle({ idle_ns, idle }, words) {
  const whole = sum(Object.values(idle_ns));
  const named = idle.map((cause) => ({ ...cause, label: cause.name.slice(0, 200) }));
  const rows = Object.entries(idle_ns)
    .filter(([, ns]) => Number(ns) > whole / 1000)
    .sort(([, a], [, b]) => Number(b) - Number(a))
    .flatMap(([cause, ns]) => {
      const inner = named
        .filter((own) => own.cause === cause && own.name && Number(own.total_ns) > whole / 100)
        .map(({ label, total_ns }) => timeBar(label, total_ns, whole, named));
      for (const row of inner) row.classList.add("inner");
      return [timeBar(words[cause] ?? cause, ns, whole, named), ...inner];
    });
  return whole ? [make("h3", {}, "Why it is idle"), ...rows] : [];
}

/** @param {string} title @param {Line[]} lines @param {number} least the whole is no less */
function lineBars(title, lines, least) {
  const whole = Math.max(least, sumOf(lines));
  const rows = lines
    .filter(({ total_ns }) => Number(total_ns) >= whole / 100)
    .map(({ label, file, line, innermost, total_ns }) => {
      const row = bar(label, Number(total_ns) / whole, `≈ ${duration(total_ns)}`, lines);
      row.title = `${file}:${line}`;
      return [row, ...(innermost ? [make("p", { className: "innermost" }, innermost.label)] : [])];
    });
  return rows.length ? [make("h3", {}, title), ...rows.flat()] : [];
}

/** @param {DeviceTimes} times @param {string} ofLines @param {Record<string, string>} causes */
function describeDevice(times, ofLines, causes) {
  const { device, split_ns, lines, classes, mean_launch_delay_ns: delay } = times;
  const [busy, idle, unknown] = [split_ns.busy, split_ns.idle, times.unknown_ns].map(Number);
  const [compute, exposed] = [split_ns.compute, split_ns.exposed_communication].map(Number);
  const whole = busy + idle + unknown;
  if (!whole) return [];
  /** @type {[string, string, number][]} */
  const parts = [
    ["compute", "compute", compute],
    ["exposed", "communication", exposed],
    ["copy", "copies", busy - compute - exposed],
    ["idle", "idle", idle],
    ["unknown", "unknown (no data)", unknown],
  ];
  const [split, legend] = ["split", "legend"].map((className) => make("div", { className }));
  for (const [className, words, ns] of parts.filter(([, , ns]) => ns > 0)) {
    split.appendChild(make("i", { className })).style.flexGrow = `${ns / whole}`;
    legend.append(make("span", {}, make("i", { className }), `${words} ${percent(ns / whole)}`));
  }
  const notes = [];
  const hidden = 1 - exposed / Number(split_ns.communication);
  if (split_ns.communication) notes.push(`Compute hides ${percent(hidden)} of all communication.`);
  if (delay !== null) notes.push(`Work starts ${duration(delay)} after its launch, on average.`);
  const busyShare = make("b", {}, percent(busy / whole));
  return [
    make("p", { className: "headline" }, busyShare, ` busy on GPU ${device}`),
    split,
    legend,
    note(notes.join(" ")),
    ...whyIdle(times, causes),
    ...lineBars(`Idle by line of code${ofLines}`, lines, idle),
    ...bars("Kernel time by class", classes),
  ];
}

/** @param {Model} model */
export function showSummary({ summary, epoch, measured, hello }) {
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
    ...notes.filter(Boolean).map(note),
    ...own.devices.flatMap((device) => describeDevice(device, ofLines, hello?.causes ?? {})),
    ...bars("Step time by phase", phasesOf(own.step_times)),
    ...bars("Regular phases", own.regular_phases),
    ...bars("The main thread's time", own.main_thread),
    ...lineBars(`By line of code${ofLines}`, own.lines, sumOf(own.main_thread)),
    ...lineBars(
      `Waiting for data, in workers${ofLines}`,
      own.worker_lines,
      sumOf(own.worker_lines),
    ),
    ...(own.startup && !own.devices.length
      ? [note(`Start-up, left out: ${duration(own.startup.total_ns)}.`)]
      : []),
  ];
  fill("answers", parts);
}

/** @param {Model} model */
export function showChoice({ processes, focus }) {
  const options = processes.map(
    (one) => new Option(`${processTitle(one, processes)} · pid ${one.pid}`, `${one.key}`),
  );
  offer("focus", options, focus?.key);
}
