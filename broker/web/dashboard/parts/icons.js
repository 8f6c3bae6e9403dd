// Line icons on a grid of 20 by 20.

import { h } from "../core/dom.js";

const PATHS = {
  overview: "M3 3h6v8H3zM12 3h5v4h-5zM12 10h5v7h-5zM3 14h6v3H3z",
  jobs: "M7 5h10M7 10h10M7 15h10M3 5h.5M3 10h.5M3 15h.5",
  clusters: "M3 3h14v6H3zM3 11h14v6H3zM6 6h.5M6 14h.5",
  usage: "M4 17v-6M8 17V4M12 17V8M16 17v-4",
  tenants: "M8 9a3 3 0 1 0 0-6 3 3 0 0 0 0 6M2 17c0-7 12-7 12 0M14 4c3 1 3 4 0 5M16 12c1 1 2 3 2 5",
  audit: "M5 2h7l4 4v12H5zM8 10h5M8 14h5",
  search: "M9 15A6 6 0 1 0 9 3a6 6 0 0 0 0 12M13.5 13.5 18 18",
  theme: "M17 12A7.5 7.5 0 1 1 8 3a6 6 0 0 0 9 9",
  keys: "M2 5h16v10H2zM5.5 8.5h.1M8.5 8.5h.1M11.5 8.5h.1M14.5 8.5h.1M7 12h6",
  leave: "M8 3H3v14h5M8 10h10M14 6l4 4-4 4",
  alert: "M10 3 2 17h16zM10 8v4M10 14.5v.1",
  check: "M10 18a8 8 0 1 0 0-16 8 8 0 0 0 0 16M6.5 10l2.5 2.5 4.5-5",
  empty: "M3 11l2-7h10l2 7v5H3zM3 11h4l1 2h4l1-2h4",
};

export function icon(name) {
  return h("svg.icon", { viewBox: "0 0 20 20", "aria-hidden": true }, h("path", { d: PATHS[name] }));
}
