// What is shown while nobody is signed in.

import { h } from "../core/dom.js";
import { sentence } from "../core/format.js";
import { session, signIn } from "../core/session.js";
import { loading } from "../parts/widgets.js";

function submitted(event) {
  event.preventDefault();
  signIn(event.target.elements.token.value);
}

export function signInPage() {
  const token = h("input", {
    name: "token",
    type: "password",
    required: true,
    autofocus: true,
    autocomplete: "current-password",
  });
  const form = h(
    "form",
    { onsubmit: submitted },
    h("label.field", "Token", token),
    h("button.primary", "Sign in"),
    h(
      "p.note",
      "An operator makes a token with ",
      h("code", "hpc-broker token"),
      ". A JWT from your identity provider works too.",
    ),
  );
  return h(
    "main.sign-in",
    h(
      ".card",
      h("h1.brand", h("img", { src: "dashboard/icon.svg", alt: "" }), "hpc-broker"),
      session.problem && h("p.problem", { role: "alert" }, sentence(session.problem)),
      session.pending ? loading() : form,
    ),
  );
}
