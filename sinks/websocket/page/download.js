// Saves what is measured or in view, and says so if that is not all of it.

/** @import { Model } from "./model.js" */
import { urlOf } from "./connection.js";
import { make } from "./dom.js";
import { duration } from "./format.js";

/** Returns what the user must be told, if anything. @param {Model} model */
export async function download({ measured, camera, epoch, elsewhere }) {
  const { start, end } = measured ?? camera;
  const url = urlOf("trace");
  url.searchParams.set("start_ns", `${epoch.absolute(start)}`);
  url.searchParams.set("end_ns", `${epoch.absolute(end)}`);
  try {
    const reply = await fetch(url);
    if (!reply.ok) return `Nothing was downloaded: ${(await reply.text()).trim()}.`;
    const href = URL.createObjectURL(await reply.blob());
    const name = `kinestream-${epoch.clock(start).replaceAll(":", "")}.pt.trace.json.gz`;
    make("a", { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
    const missing = Number(reply.headers.get("Kinestream-Missing-Ns"));
    const lacks = `The download lacks ${duration(missing)} of the ${duration(end - start)}`;
    return missing ? `${lacks}, whose activities are no longer held. ${elsewhere}` : "";
  } catch {
    return "Nothing was downloaded: the agent cannot be reached.";
  }
}
