// Calls to the HTTP API. The browser adds the session's cookie by itself.

const TIMEOUT = 45_000;

export class ApiError extends Error {
  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

export const OFFLINE = "offline";
export const UNAUTHENTICATED = "unauthenticated";

/** A list repeats its name for each item, and a value that is null or empty is left out. */
export function queryString(fields) {
  const pairs = Object.entries(fields).flatMap(([name, value]) => [value].flat().map((item) => [name, item]));
  const text = new URLSearchParams(pairs.filter(([, value]) => value != null && value !== "")).toString();
  return text && `?${text}`;
}

/** A tag for template strings that escapes each value, as in path`/jobs/${id}`. */
export function path(strings, ...values) {
  return String.raw(strings, ...values.map(encodeURIComponent));
}

export function url(route, query = {}) {
  return `v1${route}${queryString(query)}`;
}

/** Returns the reply, or throws an ApiError. */
export async function call(method, route, { query, body, headers, signal } = {}) {
  let response, text;
  try {
    response = await fetch(url(route, query), {
      method,
      body: body && JSON.stringify(body),
      headers: {
        "X-Requested-With": "dashboard",
        ...(body && { "Content-Type": "application/json" }),
        ...headers,
      },
      signal: AbortSignal.any([AbortSignal.timeout(TIMEOUT), ...(signal ? [signal] : [])]),
    });
    text = await response.text();
  } catch {
    throw new ApiError(OFFLINE, "the broker cannot be reached");
  }
  if (response.status === 204) return null;
  if (!response.headers.get("Content-Type")?.startsWith("application/json")) {
    throw new ApiError(OFFLINE, `a proxy answered in the broker's place, with status ${response.status}`);
  }
  const reply = JSON.parse(text);
  if (!response.ok) throw new ApiError(reply.code, reply.message);
  return reply;
}

export function get(route, query, signal) {
  return call("GET", route, { query, signal });
}

export function post(route, tenant, body = {}, signal = undefined) {
  return call("POST", route, { query: { tenant }, body, signal });
}
