// Starts the dashboard, and shows the page that the URL names.

import { mount } from "./core/dom.js";
import { listenForKeys } from "./core/keys.js";
import { Live } from "./core/live.js";
import { currentRoute, go, onRouteChange } from "./core/route.js";
import { onSessionChange, resume, session, signIn } from "./core/session.js";
import { audit } from "./pages/audit.js";
import { cluster } from "./pages/cluster.js";
import { clusters } from "./pages/clusters.js";
import { job } from "./pages/job/page.js";
import { jobs } from "./pages/jobs/page.js";
import { overview } from "./pages/overview.js";
import { signInPage } from "./pages/sign_in.js";
import { tenants } from "./pages/tenants.js";
import { usage } from "./pages/usage.js";
import { shell } from "./parts/shell.js";
import { empty, failure, loading } from "./parts/widgets.js";

// A page is a function of the route, which returns a `title`, a `view`, and the `sources` and `events` that
// core/live.js describes. It may add a `wayOut`, a link that is shown if the page cannot be loaded.
// The key is the path's first part, with `/*` for each further one.
const PAGES = new Map([
  ["", overview],
  ["jobs", jobs],
  ["jobs/*/*", job],
  ["clusters", clusters],
  ["clusters/*", cluster],
  ["usage", usage],
  ["tenants", tenants],
  ["audit", audit],
]);

let current; // The page that the URL names.
let shown; // The page on the screen. After a change of filter it is the former one, until the new has loaded.

function missing() {
  return {
    title: "No such page",
    sources: {},
    view: () => empty("There is no such page", "Check the address."),
  };
}

function open() {
  const route = currentRoute();
  if (route.query.has("token")) {
    // The token must not stay in the address bar or in the history.
    const token = route.query.get("token");
    go({ token: null }, { replace: true, quietly: true });
    signIn(token);
    return;
  }
  current?.live.stop();
  if (!session.identity) {
    current = shown = undefined;
    document.title = "hpc-broker";
    return;
  }
  const kind = route.path.map((part, position) => (position ? "*" : part)).join("/");
  const page = (PAGES.get(kind) ?? missing)(route);
  current = { page, path: route.path.join("/"), live: new Live(page) };
  document.title = `${page.title} · hpc-broker`;
  if (shown && shown.path !== current.path) {
    window.scrollTo(0, 0);
    document.getElementById("main")?.focus({ preventScroll: true });
  }
}

function content() {
  if (current.live.ready || current.live.error || shown?.path !== current.path) shown = current;
  const { page, live } = shown;
  if (live.ready) return page.view(live);
  return live.error ? failure(live.error, page.wayOut) : loading(6);
}

function view() {
  if (!current) return signInPage();
  return shell(current.live, content(), { busy: shown !== current, path: current.path });
}

mount(document.getElementById("app"), view);
onRouteChange(open);
onSessionChange(open);
listenForKeys();
if (currentRoute().query.has("token")) open();
else resume();
