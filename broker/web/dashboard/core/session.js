// Who is signed in, and which of their tenants the pages are about.

import { call, get, UNAUTHENTICATED } from "./api.js";
import { redraw } from "./dom.js";
import { currentRoute } from "./route.js";

const RETRY = 2000;

// `identity` is there while somebody is signed in. Otherwise `problem` may say why not.
export const session = { identity: undefined, pending: true, problem: undefined };
let changed;

export function onSessionChange(listener) {
  changed = listener;
}

function settle(identity, problem) {
  Object.assign(session, { identity, problem, pending: false });
  changed();
  redraw();
}

async function identify() {
  const known = await get("/dashboard/session");
  return { ...(await get("/identity", { tenant: known.tenants[0] })), ...known };
}

/** Take up the session that the browser may already have. */
export async function resume() {
  try {
    settle(await identify());
  } catch (error) {
    if (error.code === UNAUTHENTICATED || error.code === "forbidden") return settle();
    session.problem = `${error.message}; trying again`;
    redraw();
    setTimeout(resume, RETRY);
  }
}

export async function signIn(token) {
  try {
    // A header cannot hold anything else, and `fetch` would report that like a broken connection.
    if (/[^ -~]/.test(token.trim())) throw new Error("the token has a character that no token has");
    await call("POST", "/dashboard/session", { headers: { Authorization: `Bearer ${token.trim()}` } });
    settle(await identify());
  } catch (error) {
    settle(undefined, error.message);
  }
}

export async function signOut() {
  await call("DELETE", "/dashboard/session");
  settle();
}

export function ended() {
  if (session.identity) settle(undefined, "your session has ended");
}

/** The tenant to name in calls. An operator who has chosen none sees all tenants. */
export function chosenTenant() {
  const { operator, tenants } = session.identity;
  return currentRoute().query.get("tenant") ?? (operator && tenants.length > 1 ? undefined : tenants[0]);
}

export function mayControl() {
  return !session.identity.read_only;
}

export function mayOperate() {
  return session.identity.may_operate && mayControl();
}
