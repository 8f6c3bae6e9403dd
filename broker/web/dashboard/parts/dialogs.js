// Questions that must be answered before an action, and short notices of its result.

import { UNAUTHENTICATED } from "../core/api.js";
import { h, redraw, render } from "../core/dom.js";
import { sentence } from "../core/format.js";
import { ended } from "../core/session.js";

const NOTICE_TIME = 8000;
const notices = new Set();

/** Resolves to the form's fields if the button `confirm` was pressed, and otherwise to null. */
export function ask(title, body, { confirm, danger = false } = {}) {
  const dialog = document.body.appendChild(document.createElement("dialog"));
  dialog.ariaLabel = title;
  const { promise, resolve } = Promise.withResolvers();
  const submitted = (event) => {
    event.preventDefault();
    resolve(Object.fromEntries(new FormData(event.target)));
    dialog.close();
  };
  const buttons = h(
    "footer",
    h("button", { type: "button", onclick: () => dialog.close() }, confirm ? "Back" : "Close"),
    confirm && h(danger ? "button.danger" : "button.primary", confirm),
  );
  render(dialog, h("form", { onsubmit: submitted }, h("h2", title), body, buttons));
  dialog.onclose = () => {
    resolve(null);
    dialog.remove();
  };
  dialog.showModal();
  return promise;
}

export function reasonField(placeholder) {
  const input = h("input", { name: "reason", maxlength: 500, placeholder, autocomplete: "off" });
  return h("label.field", "Reason, which users will see", input);
}

/** Returns a function that removes the notice. Unless it is `lasting`, it soon goes by itself. */
export function notify(content, { tone = "completed", lasting = false } = {}) {
  const notice = { content, tone };
  const remove = () => {
    notices.delete(notice);
    redraw();
  };
  notices.add(Object.assign(notice, { remove }));
  if (!lasting) setTimeout(remove, NOTICE_TIME);
  redraw();
  return remove;
}

/** Run an action, say so if it fails, and bring the page up to date. */
export async function act(live, action) {
  try {
    await action();
  } catch (error) {
    if (error.code === UNAUTHENTICATED) return ended();
    notify(sentence(error.message), { tone: "failed", lasting: true });
  }
  live.refresh();
}

export function noticeList() {
  const notice = ({ content, tone, remove }) =>
    h(
      ".notice",
      { "data-tone": tone },
      h("div", content),
      h("button.plain", { "aria-label": "Dismiss", onclick: remove }, "×"),
    );
  return h(".notices", { role: "status" }, [...notices].map(notice));
}
