// All that is known of the selected activity, and its links.

/** @import { Actions } from "./actions.js" */
/** @import { Model } from "./model.js" */
import { element, facts, fill, link, make, note } from "./dom.js";
import { count, duration, valueText } from "./format.js";

const WORK_SHOWN = 12;

/** @param {PythonFrame[]} frames */
function describeStack(frames) {
  const items = frames
    .toReversed()
    .map(({ label, file, user }) =>
      make("li", { className: user ? "" : "note", title: file }, label),
    );
  return [make("h3", {}, "Stack, innermost first"), make("ul", { className: "frames" }, ...items)];
}

/** @param {Model} model @param {Actions} actions */
export function showDetails({ selection, epoch, elsewhere }, actions) {
  element("details-section").hidden = !selection;
  if (!selection) return;
  const { activity, launch, op, work = [], work_count = 0, work_ns = 0 } = selection;
  if (!activity) {
    const isAnswered = "type" in selection;
    const text = isAnswered ? `This activity is no longer held. ${elsewhere}` : "Looking it up…";
    return fill("details", [note(text)]);
  }
  const to = (/** @type {Placed} */ one) => link(one.label, () => actions.goTo(one));
  const { start, end } = epoch.stretch(activity);
  /** @type {[string, Node | string | null][]} */
  const pairs = [
    ["Kind", activity.kind],
    ["Start", epoch.clock(start, 1)],
    ["Duration", duration(end - start, 6)],
    ["Op", op ? to(op) : activity.op || (activity.op_observed ? null : "not observed")],
    ["Annotation", activity.annotation || null],
    ["Launch", launch ? to(launch) : null],
    [
      "Launch delay",
      activity.launch_delay_ns === null ? null : duration(activity.launch_delay_ns, 4),
    ],
  ];
  /** @type {Record<string, unknown>} */
  const metadata = {
    "External id": activity.external_id,
    correlation: activity.correlation,
    ...activity.metadata,
  };
  if (activity.frames) delete metadata["Python stack"];
  for (const [key, value] of Object.entries(metadata))
    pairs.push([key, value === null ? null : valueText(value)]);
  const known = /** @type {[string, Node | string][]} */ (
    pairs.filter(([, value]) => value !== null)
  );
  const launched = work.slice(0, WORK_SHOWN).map((one) => make("li", {}, to(one)));
  if (work_count > WORK_SHOWN)
    launched.push(make("li", {}, `and ${count(work_count - WORK_SHOWN)} more`));
  const hasLinks = launch || op || work.length;
  fill("details", [
    make("p", { className: "name" }, activity.name),
    make(
      "p",
      {},
      make("button", { onclick: () => actions.showSelection(false) }, "Zoom to it"),
      " ",
      make(
        "button",
        { onclick: () => actions.showSelection(true), hidden: !hasLinks },
        "Show its links",
      ),
    ),
    ...(work_count
      ? [
          make("h3", {}, `Launched ${count(work_count)}, for ${duration(work_ns)} of GPU time`),
          make("ul", {}, ...launched),
        ]
      : []),
    ...(activity.frames ? describeStack(activity.frames) : []),
    facts(known),
  ]);
}
