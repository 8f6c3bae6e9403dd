// All clusters, side by side.

import { get } from "../core/api.js";
import { h } from "../core/dom.js";
import { plural, sum } from "../core/format.js";
import { link } from "../core/route.js";
import { chosenTenant } from "../core/session.js";
import { clusterCards, drainButton } from "../parts/cluster_parts.js";
import { heading } from "../parts/widgets.js";

function footer(live, info) {
  const nodes = sum(Object.values(info.totals?.nodes ?? {}));
  const size = info.totals
    ? `${plural(nodes, "node")} and ${plural(info.queues?.length ?? 0, "queue")}`
    : "Details";
  return h("footer.pager", h("a", { href: link(["clusters", info.cluster]) }, size), drainButton(live, info));
}

export function clusters() {
  const tenant = chosenTenant();
  return {
    title: "Clusters",
    events: { tenant, tasks: false },
    sources: { all: { load: (signal) => get("/clusters", { tenant }, signal), pause: 2000, every: 5000 } },
    view: (live) => [heading("Clusters"), clusterCards(live.data.all.clusters, (info) => footer(live, info))],
  };
}
