// Where the job's wall time went, across its restarts.

/** @import { Model } from "./model.js" */
import { bar } from "./answers_panel.js";
import { element, fill, make, note } from "./dom.js";
import { count, duration, percent } from "./format.js";

/** The store knows earlier agents' runs too. @param {Model} model */
function jobInView({ status, history, focus }) {
  const stored = history?.goodput?.jobs.at(-1);
  const live = status?.goodput?.jobs.findLast((one) => one.job === focus?.job);
  return stored && (!live || stored.job === live.job) ? stored : live;
}

/** @param {Model} model */
export function showGoodput(model) {
  const job = jobInView(model);
  element("goodput-section").hidden = !job;
  if (!job) return;
  const wall = Number(job.wall_ns);
  /** @param {string} label @param {Time} time @param {number} hours */
  const row = (label, time, hours) => {
    const share = Number(time) / wall;
    const made = bar(label, share, `${duration(time)} · ${percent(share)}`);
    if (hours) made.title = `${hours.toPrecision(3)} GPU hours`;
    return made;
  };
  const lost = Object.entries(job.lost_ns)
    .filter(([, ns]) => Number(ns))
    .map(([part, ns]) => row(model.hello?.losses?.[part] ?? part, ns, job.lost_gpu_hours[part]));
  const [best, restarts] = [job.best_checkpoint_interval_steps, job.restarts];
  const notes = [
    job.gpu_hours ? `That is ${Number(job.gpu_hours.toPrecision(3))} GPU hours.` : "",
    restarts ? `It was restarted ${restarts > 1 ? `${count(restarts)} times` : "once"}.` : "",
    job.assumption,
    best ? `A checkpoint every ${count(best)} steps would lose least.` : "",
  ];
  const share = make("b", {}, percent(Number(job.productive_ns) / wall));
  fill("goodput", [
    make("p", { className: "headline" }, share, ` of ${duration(wall)} was productive`),
    row(`${count(job.productive_steps)} steps`, job.productive_ns, job.productive_gpu_hours),
    ...lost,
    note(notes.filter(Boolean).join(" ")),
  ]);
}
