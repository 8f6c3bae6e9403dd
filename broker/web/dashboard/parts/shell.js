// What is around every page: the navigation, the search box, and the state of the connection.

import { h } from "../core/dom.js";
import { clock, sentence } from "../core/format.js";
import { currentRoute, go, link } from "../core/route.js";
import { chosenTenant, session, signOut } from "../core/session.js";
import { switchTheme } from "../core/theme.js";
import { act, ask, noticeList } from "./dialogs.js";
import { icon } from "./icons.js";
import { searchBox } from "./search.js";
import { facts, select } from "./widgets.js";

const SHORTCUTS = [
  ["/", "Search for jobs"],
  ["g o, g j, g c", "Go to the overview, jobs or clusters"],
  ["g u, g t, g a", "Go to usage, tenants or the audit trail"],
  ["j, k", "Move to the next or the previous row"],
  ["x", "Select the row"],
  ["Enter", "Open the row"],
  ["← →", "Move through a chart, tasks or nodes"],
  ["p", "Pause or resume the updates"],
  ["t", "Switch the theme"],
];
const STATUSES = {
  live: ["completed", "Live"],
  polling: ["queued", "Polling"],
  paused: ["held", "Paused"],
  disconnected: ["failed", "Disconnected"],
};

function navigation() {
  const section = currentRoute().path[0] ?? "overview";
  const names = [
    "Overview",
    "Jobs",
    "Clusters",
    "Usage",
    "Tenants",
    ...(session.identity.may_operate ? ["Audit"] : []),
  ];
  const entry = (name) => {
    const id = name.toLowerCase();
    const href = link(id === "overview" ? [] : [id]);
    return h(
      "a",
      { href, "aria-current": id === section && "page", "data-key": `g ${id[0]}` },
      icon(id),
      name,
    );
  };
  return h("nav", { "aria-label": "Pages" }, names.map(entry));
}

function tenantChoice() {
  const { operator, tenants } = session.identity;
  const options = [...(operator ? [["", "All tenants"]] : []), ...tenants.map((name) => [name, name])];
  return (
    tenants.length > 1 && select("Tenant", options, chosenTenant(), (tenant) => go({ tenant, cursor: null }))
  );
}

function tool(name, label, key, onclick) {
  return h("button.plain", { "aria-label": label, title: label, "data-key": key, onclick }, icon(name));
}

function showShortcuts() {
  ask("Keyboard shortcuts", facts(SHORTCUTS.map(([keys, meaning]) => [meaning, h("kbd", keys)])));
}

function account() {
  const { namespace, operator, read_only, tenants, user } = session.identity;
  const role = [operator ? "Operator" : tenants.join(", "), read_only && "read-only"]
    .filter(Boolean)
    .join(", ");
  return h(
    ".account",
    h("strong", role),
    h("span", { title: user }, user),
    h("span", `Namespace ${namespace}`),
  );
}

function topBar(live) {
  const [tone, status] = STATUSES[live.status];
  const pause = {
    title: "Pause or resume the updates",
    "data-key": "p",
    onclick: () => (live.paused = !live.paused),
  };
  return h(
    "header.top",
    searchBox(),
    tenantChoice(),
    h("button.plain.status", { "data-tone": tone, ...pause }, h("span", status)),
    tool("theme", "Switch the theme", "t", switchTheme),
    tool("keys", "Keyboard shortcuts", "?", showShortcuts),
    tool("leave", "Sign out", null, () => act(live, signOut)),
  );
}

function outage(live) {
  const age = live.updatedAt && ` What you see is from ${clock(live.updatedAt)}.`;
  return h(".outage", { role: "alert" }, sentence(live.error.message), age, " The dashboard keeps trying.");
}

export function shell(live, content, { busy, path }) {
  const brand = h(
    "a.brand",
    { href: link([]) },
    h("img", { src: "dashboard/icon.svg", alt: "" }),
    "hpc-broker",
  );
  return h(
    ".shell",
    h("button.skip", { onclick: () => document.getElementById("main").focus() }, "Skip to the content"),
    h("aside", brand, navigation(), account()),
    h(
      ".column",
      topBar(live),
      live.status === "disconnected" && outage(live),
      h("main", { id: "main", tabindex: -1, "aria-busy": busy }, h(".page", { key: path }, content)),
    ),
    noticeList(),
  );
}
