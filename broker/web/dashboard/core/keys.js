// Keyboard shortcuts. They only click or focus what is on the page, so each also works with Tab and Enter.

let prefix = false;

function step(offset) {
  const rows = [...document.querySelectorAll("[data-row]")];
  const position = rows.findIndex((row) => row.closest("tr").contains(document.activeElement));
  rows[position < 0 ? 0 : position + offset]?.focus();
}

function press(key) {
  const target = document.querySelector(`[data-key="${CSS.escape(key)}"]`);
  if (target instanceof HTMLInputElement) target.focus();
  else target?.click();
  return Boolean(target);
}

function handle(key) {
  const afterPrefix = prefix;
  prefix = key === "g" && !afterPrefix;
  if (afterPrefix) return press(`g ${key}`);
  if (key === "j" || key === "k") step(key === "j" ? 1 : -1);
  else if (key === "x") document.activeElement.closest("tr")?.querySelector("[type=checkbox]")?.click();
  else return press(key);
  return true;
}

export function listenForKeys() {
  document.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]")) return;
    if (event.target.matches("input:not([type=checkbox]), select")) {
      if (event.key === "Escape") event.target.blur();
    } else if (handle(event.key)) {
      event.preventDefault();
    }
  });
}
