// The theme follows the system's until somebody chooses the other one.

const system = matchMedia("(prefers-color-scheme: dark)");
const root = document.documentElement;
root.dataset.theme = localStorage.getItem("theme") ?? "";

export function switchTheme() {
  const systems = system.matches ? "dark" : "light";
  const other = (root.dataset.theme || systems) === "dark" ? "light" : "dark";
  root.dataset.theme = other === systems ? "" : other;
  localStorage.setItem("theme", root.dataset.theme);
}
