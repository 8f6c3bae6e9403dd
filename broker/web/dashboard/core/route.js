// The URL's fragment names the page and holds its filters, as in `#/jobs?state=failed`.

import { queryString } from "./api.js";
import { redraw } from "./dom.js";

let changed;

export function currentRoute() {
  const [, path, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  // URLSearchParams decodes what it can of a damaged address, where decodeURIComponent would throw.
  const parts = path.split("/").map((part) => new URLSearchParams(`_=${part}`).get("_"));
  return { path: parts.filter(Boolean), query: new URLSearchParams(query) };
}

export function onRouteChange(listener) {
  changed = () => {
    listener();
    redraw();
  };
  window.addEventListener("hashchange", changed);
}

/** The address of another page. The chosen tenant goes along. */
export function link(parts, query = {}) {
  const tenant = currentRoute().query.get("tenant");
  return `#/${parts.map(encodeURIComponent).join("/")}${queryString({ tenant, ...query })}`;
}

export function jobLink({ tenant, job_id }, query) {
  return link(["jobs", tenant, job_id], query);
}

/** The address of this page with some parameters changed. Null removes one. */
export function here(changes) {
  const { path, query } = currentRoute();
  const kept = Object.fromEntries([...query.keys()].map((name) => [name, query.getAll(name)]));
  return link(path, { ...kept, ...changes });
}

export function go(changes, { replace = false, quietly = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", here(changes));
  if (!quietly) changed();
}
