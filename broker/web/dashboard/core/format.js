// Numbers, sizes and times as people read them.

const compactNumbers = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const wholeNumbers = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const smallNumbers = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const moments = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
const clocks = new Intl.DateTimeFormat(undefined, { timeStyle: "medium" });

export function number(value) {
  return value == null ? "–" : (value < 100 ? smallNumbers : wholeNumbers).format(value);
}

export function compact(value) {
  return compactNumbers.format(value);
}

export function plural(count, noun) {
  return `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
}

export function percent(share) {
  return share == null ? "–" : `${Math.round(share * 100)}%`;
}

export function bytes(size) {
  const power = Math.min(5, Math.floor(Math.log2(Math.max(1, size)) / 10));
  return `${number(size / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}

/** The two largest units, as in `3h 20m`. */
export function duration(seconds) {
  if (seconds < 10) return `${Math.round(Math.max(0, seconds) * 10) / 10}s`;
  const whole = Math.round(seconds);
  const figures = [whole / 86400, (whole / 3600) % 24, (whole / 60) % 60, whole % 60].map(Math.floor);
  const first = figures.findIndex(Boolean);
  const parts = figures.map((figure, unit) => figure && `${figure}${"dhms"[unit]}`);
  return parts
    .slice(first, first + 2)
    .filter(Boolean)
    .join(" ");
}

export function secondsBetween(start, end = Date.now()) {
  return (new Date(end) - new Date(start)) / 1000;
}

export function ago(time) {
  const seconds = secondsBetween(time);
  return seconds < 30 ? "just now" : `${duration(Math.max(60, seconds)).split(" ")[0]} ago`;
}

export function moment(time) {
  return moments.format(new Date(time));
}

/** The time of day, with the date unless that is today. */
export function clock(time) {
  const date = new Date(time);
  return date.toDateString() === new Date().toDateString() ? clocks.format(date) : moment(time);
}

export function words(name) {
  return name.replaceAll("_", " ");
}

// Any other first word may be a name, whose letters must stay as they are.
const OPENINGS = /^(?=(an?|the|there|this|its?|no|your|jobs|waits|cannot) )./;

/** The API's messages are phrases, which start in lower case and have no full stop. */
export function sentence(text) {
  return text.replace(OPENINGS, (letter) => letter.toUpperCase()).replace(/(?<![.!?])$/, ".");
}

export function sum(values) {
  return values.reduce((total, value) => total + (value ?? 0), 0);
}
