// Only the present item is ever in the document, so the page is as quick with thousands of items as with ten.
const MOST_MATCHES = 8;
const MOST_MEMBERS = 18;
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const items = data.items;
const examples = new Map(data.examples);
const decisions = new Decisions(data.id);
const search = byId("search");

let position = firstUndecided();
let matches = [];
let highlighted = 0;
let members = new Map(); // the positions of the like items on show, and whether each is ticked

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function firstUndecided(from = 0) {
  while (from < items.length && decisions.labels.has(from)) from += 1;
  return from;
}

// What is typed finds a class whatever its case, accents and underscores.
const foldedNames = new Map();
function fold(text) {
  if (!foldedNames.has(text)) {
    foldedNames.set(text, text.normalize("NFD").replace(/\p{Diacritic}/gu, "").replace(/[\s_]+/g, " ").toLowerCase());
  }
  return foldedNames.get(text);
}

function findMatches() {
  const typed = search.value.trim();
  if (!typed) return [];
  const wanted = fold(typed);
  const words = wanted.split(" ");
  const known = [...new Set([...data.classes, ...decisions.labels.values()])];
  const place = (label) => [label === typed, fold(label) === wanted, fold(label).startsWith(wanted), true].indexOf(true);
  const found = known.filter((label) => words.every((word) => fold(label).includes(word)) && label);
  const best = found.sort((a, b) => place(a) - place(b)).slice(0, MOST_MATCHES).map((label) => ({ label }));
  return known.includes(typed) ? best : [...best, { label: typed, isNew: true }];
}

function chosenLabel() {
  return matches.length ? matches[highlighted].label : items[position].suggested;
}

// Drawing

function classBlock(role, label) {
  const pictures = (examples.get(label) ?? []).map((src) => element("img", { src, alt: "" }));
  return [
    element("h2", {}, element("span", { className: "role" }, `${role} `), label),
    element("div", { className: "strip" }, ...pictures),
  ];
}

function drawChoices() {
  const item = items[position];
  const rows = matches.map((match, index) => {
    const text = match.isNew ? `New class: ${match.label}` : match.label;
    return element("li", { role: "option", ariaSelected: index === highlighted, onclick: () => decide(match.label) }, text);
  });
  byId("matches").replaceChildren(...rows);
  const label = chosenLabel();
  const others = item.candidates.filter((candidate) => candidate !== label).slice(0, 2);
  byId("classes").replaceChildren(
    ...(item.label ? classBlock("Labelled", item.label) : []),
    ...(label ? classBlock(matches.length ? "Typed" : "Suggested", label) : []),
    ...others.flatMap((candidate) => classBlock("Or", candidate)),
  );
  byId("accept").disabled = byId("accept-group").disabled = !label;
}

function drawGroup() {
  const isAlike = (other) => other !== position && items[other].group === items[position].group;
  const alike = [...items.keys()].filter((other) => isAlike(other) && !decisions.labels.has(other));
  members = new Map(alike.slice(0, MOST_MEMBERS).map((other) => [other, true]));
  const pictures = [...members.keys()].map((other) => {
    const { url, image } = items[other];
    const picture = element("img", { src: url, alt: image, title: image, role: "checkbox", ariaChecked: true });
    picture.onclick = () => {
      members.set(other, !members.get(other));
      picture.ariaChecked = members.get(other);
    };
    return picture;
  });
  byId("members").replaceChildren(...pictures);
  byId("group").hidden = !pictures.length;
}

function describeDecision(item, label) {
  if (!label) return "Decided: left out";
  return label === item.label ? `Decided: stays ${label}` : `Decided: ${label}`;
}

function drawHeader() {
  const count = (number) => number.toLocaleString("en");
  const place = position < items.length ? `Image ${count(position + 1)} of ${count(items.length)}. ` : "";
  const leftOut = data.leftOut ? ` ${count(data.leftOut)} more did not fit on this page.` : "";
  byId("progress").textContent = `${place}${count(decisions.labels.size)} decided.${leftOut}`;
  byId("undo").disabled = !decisions.steps.length;
  byId("save").classList.toggle("unsaved", !decisions.isSaved);
  byId("warning").hidden = decisions.canKeep;
  byId("warning").textContent = "This browser does not keep your decisions. Save them before you leave the page.";
}

function drawEnd() {
  const undecided = items.length - decisions.labels.size;
  const done = items.length ? "Every image is decided." : "There is nothing to review.";
  byId("end-title").textContent = undecided ? `That was the last image. You skipped ${undecided}.` : done;
  byId("resume").hidden = !undecided;
}

function goTo(next) {
  position = Math.min(Math.max(next, 0), items.length);
  search.value = "";
  matches = [];
  const item = items[position];
  byId("item").hidden = !item;
  byId("end").hidden = Boolean(item);
  drawHeader();
  if (!item) return drawEnd();
  byId("picture").src = item.url;
  byId("name").textContent = item.image;
  byId("reason").textContent = item.reason;
  byId("decision").hidden = !decisions.labels.has(position);
  byId("decision").textContent = describeDecision(item, decisions.labels.get(position));
  drawChoices();
  drawGroup();
  search.focus({ preventScroll: true });
}

// Acting

function decide(label, others = []) {
  decisions.decide(label, [position, ...others]);
  goTo(firstUndecided(position + 1));
}

function accept(withGroup) {
  const ticked = [...members.keys()].filter((other) => members.get(other));
  if (chosenLabel()) decide(chosenLabel(), withGroup ? ticked : []);
}

function highlight(step) {
  highlighted = (highlighted + step + matches.length) % matches.length;
  drawChoices();
}

function save() {
  const file = new Blob([decisions.asCsv(items)], { type: "text/csv" });
  element("a", { href: URL.createObjectURL(file), download: "corrections.csv" }).click();
  decisions.keep(true);
  drawHeader();
}

const actions = {
  accept: () => accept(false),
  "accept-group": () => accept(true),
  reject: () => decide(items[position].label),
  drop: () => decide(""),
  skip: () => goTo(position + 1),
  back: () => goTo(position - 1),
  resume: () => goTo(firstUndecided()),
  undo: () => decisions.steps.length && goTo(decisions.undo()),
  save,
};

// Letters and digits are left for typing, so no class's name can set off an action.
function actionOf(event) {
  if (event.ctrlKey || event.metaKey) {
    return { z: search.value ? null : actions.undo, s: actions.save }[event.key.toLowerCase()];
  }
  if (event.altKey || event.isComposing) return null;
  if (position === items.length) return { Enter: actions.resume, ArrowLeft: actions.back }[event.key];
  if (event.key === "Enter") return event.shiftKey ? actions["accept-group"] : actions.accept;
  if (matches.length) {
    return { ArrowDown: () => highlight(1), ArrowUp: () => highlight(-1), Escape: () => goTo(position) }[event.key];
  }
  const keys = { ArrowDown: actions.reject, ArrowRight: actions.skip, ArrowLeft: actions.back, Delete: actions.drop };
  return keys[event.key];
}

for (const [id, action] of Object.entries(actions)) byId(id).onclick = action;

document.addEventListener("keydown", (event) => {
  const action = actionOf(event);
  if (action) {
    event.preventDefault();
    // A key that is held down may page through the images, but decides only once.
    if (!event.repeat || action === actions.skip || action === actions.back) action();
  } else if (event.key.length === 1 && !event.ctrlKey && !event.metaKey) {
    search.focus({ preventScroll: true });
  }
});

search.addEventListener("input", () => {
  matches = findMatches();
  highlighted = 0;
  drawChoices();
});

// The same page in another tab has decided something.
window.addEventListener("storage", (event) => {
  if (event.key !== decisions.key) return;
  decisions.load();
  goTo(position);
});

window.addEventListener("beforeunload", (event) => {
  if (!decisions.canKeep && !decisions.isSaved) event.preventDefault();
});

goTo(position);
