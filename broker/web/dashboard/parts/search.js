// The search box. On the list of jobs it filters as you type, and elsewhere Enter leads to that list.

import { h } from "../core/dom.js";
import { currentRoute, go, here, link } from "../core/route.js";
import { icon } from "./icons.js";

const TYPING_PAUSE = 250;
let timer;

function onList() {
  return currentRoute().path.join("/") === "jobs";
}

function search(text) {
  const changes = { q: text.trim(), cursor: null };
  if (!onList()) location.hash = link(["jobs"], changes);
  // Only the first letters make an entry in the history, so that Back leaves the search in one step.
  else if (here(changes) !== here({})) go(changes, { replace: currentRoute().query.has("q") });
}

export function searchBox() {
  const typed = ({ target }) => {
    clearTimeout(timer);
    timer = setTimeout(() => onList() && search(target.value), TYPING_PAUSE);
  };
  const submitted = (event) => {
    event.preventDefault();
    clearTimeout(timer);
    search(event.target.elements.q.value);
  };
  const input = h("input", {
    type: "search",
    name: "q",
    maxlength: 512,
    autocomplete: "off",
    "aria-label": "Search for jobs",
    placeholder: "Search by id, native id, name or label=value",
    "data-key": "/",
    value: currentRoute().query.get("q") ?? "",
    oninput: typed,
  });
  return h("form.search", { role: "search", onsubmit: submitted }, icon("search"), input, h("kbd", "/"));
}
