// Saves what is ticked and typed as it changes, and drops the second click of a double click.
"use strict";

const form = document.getElementById("inbox");
let clicked = false;
let saving = null;
let unsaved = false;

// A browser goes on counting clicks when the first has led to another page.
addEventListener("click", (event) => {
  if (event.detail > 1 && (!clicked || event.target.closest("button"))) {
    event.preventDefault();
    event.stopPropagation();
  } else {
    clicked = true;
  }
}, true);

function send(keepalive) {
  unsaved = false;
  const body = new URLSearchParams(new FormData(form));
  return fetch(form.dataset.keep, { method: "POST", body, keepalive, redirect: "manual" });
}

// One at a time, so that none overtakes a later one.
function save() {
  unsaved = true;
  saving ??= (async () => {
    while (unsaved) await send(false).catch(() => {});
    saving = null;
  })();
}

if (form?.querySelector(".choices, .bulk")) {
  form.addEventListener("input", save);
  addEventListener("pagehide", () => unsaved && send(true));
  form.addEventListener("submit", (event) => {
    if (!saving) return;
    event.preventDefault();
    saving.then(() => form.requestSubmit(event.submitter));
  });
}
