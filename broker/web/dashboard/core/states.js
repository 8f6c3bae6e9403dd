// The states of a job, in the order in which they are shown.

export const UNSTARTED = ["accepted", "waiting", "staging", "queued", "held"];
export const UNFINISHED = [...UNSTARTED, "running", "suspended", "collecting"];
export const FINAL = ["completed", "failed", "cancelled", "rejected", "lost"];
export const STATES = [...UNFINISHED, ...FINAL];

export function isFinal(state) {
  return FINAL.includes(state);
}

/** The states that have a count, each with its count. */
export function inOrder(counts = {}) {
  return STATES.filter((state) => counts[state]).map((state) => [state, counts[state]]);
}
