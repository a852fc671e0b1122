// Keeps the inbox up to date. What somebody has opened, ticked or typed in is never swapped for
// another version unasked, and no row moves while their hands are on the list.
// `form` and `save` are those of inbox_form.js.
"use strict";

const PAUSE = 2000;
const PATIENCE = 15000;
const list = document.getElementById("items");
const trouble = document.getElementById("trouble");
const all = document.getElementById("all");
const edited = new WeakMap(); // for each item, the fields that were typed in
const newest = new WeakMap(); // for each item that is out of date, what it has become
let signedOut = false;

const tick = (item) => item.querySelector(".tick input");
const inUse = (item) => item.querySelector("details").open || tick(item)?.checked || edited.has(item);

function element(tag, className, text) {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function flag(item, text) {
  item.querySelector(".flag")?.remove();
  if (text) item.querySelector(".title").append(" ", element("span", "flag badge bad", text));
}

// With no `state`, the item is as the server has it. The server checks the version in any case.
function mark(item, state) {
  if (item.dataset.state === state) return;
  item.dataset.state = state;
  item.classList.toggle("gone", state === "gone");
  item.querySelector(".stale")?.remove();
  for (const button of item.querySelectorAll(".choice button")) button.disabled = Boolean(state);
  flag(item, state);
  if (!state) return;
  const gone = state === "gone";
  const text = gone
    ? "This no longer waits here: it has been decided, or has moved on."
    : "This has changed since it was shown.";
  const notice = element("p", "stale notice warn", text);
  const button = element("button", "", gone ? "Dismiss" : "Show how it stands now");
  button.onclick = () => (gone ? item.remove() : renew(item));
  notice.role = "alert";
  notice.append(button);
  item.querySelector(".body").prepend(notice);
}

// What was typed moves to the new version. A tick does not: it was given to the old one.
function renew(item) {
  const fresh = newest.get(item);
  fresh.querySelector("details").open = item.querySelector("details").open;
  for (const old of edited.get(item) ?? []) {
    const field = fresh.querySelector(`[name="${old.name}"]`);
    if (field) field.value = old.value;
    else fresh.querySelector(".body").append(old.closest("label"));
    edited.set(fresh, (edited.get(fresh) ?? new Set()).add(field ?? old));
  }
  item.replaceWith(fresh);
  return fresh;
}

function refresh(old, fresh) {
  const selection = getSelection();
  const selected = !selection.isCollapsed && selection.containsNode(old, true);
  if (!selected && !old.contains(document.activeElement) && !old.isEqualNode(fresh)) {
    old.replaceWith(fresh);
  }
}

function merge(page) {
  const busy = list.matches(":hover") || list.contains(document.activeElement);
  const coming = [...page.getElementById("items").children];
  const ids = new Set(coming.map((fresh) => fresh.id));
  for (const item of [...list.children].filter((item) => !ids.has(item.id))) {
    if (busy || inUse(item)) mark(item, "gone");
    else item.remove();
  }
  let next = null;
  for (const fresh of busy ? coming : coming.reverse()) {
    let item = document.getElementById(fresh.id);
    if (!item) {
      item = list.insertBefore(fresh, busy ? null : next);
    } else if (item.dataset.version === fresh.dataset.version) {
      mark(item, item.dataset.state && "");
      for (const part of ["about", "told"]) {
        refresh(...[item, fresh].map((one) => one.querySelector(`[data-part=${part}]`)));
      }
    } else {
      newest.set(item, fresh);
      if (inUse(item)) mark(item, "changed");
      else flag((item = renew(item)), "updated");
    }
    next = item;
  }
  const progress = page.getElementById("progress");
  if (progress) refresh(document.getElementById("progress"), progress);
  // After signing in again in another tab, the form belongs to the new session.
  const [ours, theirs] = [form, page.getElementById("inbox")].map((one) => one.elements);
  if (ours.by.value === theirs.by.value && ours.csrf.value !== theirs.csrf.value) {
    ours.csrf.value = theirs.csrf.value;
    if (all) save();
  }
  // A banner that comes or goes would move the rows.
  for (const id of busy ? ["tabs", "pager"] : ["brakes", "tabs", "pager"]) {
    refresh(document.getElementById(id), page.getElementById(id));
  }
}

async function poll() {
  let problem = "";
  try {
    if (document.hidden) return;
    const options = { redirect: "manual", signal: AbortSignal.timeout(PATIENCE) };
    const reply = await fetch(list.dataset.source, options);
    if (reply.ok) merge(new DOMParser().parseFromString(await reply.text(), "text/html"));
    else if (reply.type === "opaqueredirect") problem = "you have been signed out";
    else problem = "the server cannot read the ledger";
    // A server that has restarted has forgotten what was typed. It keeps this for the next session.
    if (reply.type === "opaqueredirect" && all && !signedOut) save();
    signedOut = reply.type === "opaqueredirect";
  } catch {
    problem = "the server does not answer";
  } finally {
    trouble.textContent = problem && `This page may be out of date: ${problem}.`;
    trouble.hidden = !problem;
    setTimeout(poll, PAUSE);
  }
}

list.addEventListener("input", ({ target }) => {
  const item = target.closest(".item");
  if (target !== tick(item)) edited.set(item, (edited.get(item) ?? new Set()).add(target));
});

if (all) {
  all.parentElement.hidden = false;
  all.onchange = () => {
    for (const box of list.querySelectorAll(".item:not(.gone) .tick input")) box.checked = all.checked;
    save();
  };
}
setTimeout(poll, PAUSE);
