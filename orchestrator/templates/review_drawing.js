// What the page shows. Only the present item is ever in the document, so thousands are as quick as ten.
const MOST_MATCHES = 8;
const MOST_LISTED = 500;
const MOST_CHOICES = 3;
const MOST_MEMBERS = 6;
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const items = data.items;
const examples = new Map(data.examples);
const decisions = new Decisions(data.kind, data.key, items);
const search = byId("search");
const count = (number) => number.toLocaleString("en");

let position = 0;
let matches = [];
let highlighted = -1;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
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
  const known = [...new Set([...data.classes, ...decisions.labels.values()])].filter(Boolean);
  const typed = search.value.trim();
  if (!typed) return known.sort().slice(0, MOST_LISTED).map((label) => ({ label }));
  const wanted = fold(typed);
  const words = wanted.split(" ");
  const place = (label) => [label === typed, fold(label) === wanted, fold(label).startsWith(wanted), true].indexOf(true);
  const found = known.filter((label) => words.every((word) => fold(label).includes(word)));
  const best = found.sort((a, b) => place(a) - place(b)).slice(0, MOST_MATCHES).map((label) => ({ label }));
  return known.includes(typed) ? best : [...best, { label: typed, isNew: true }];
}

// What Enter would record, or undefined.
function chosenLabel() {
  if (matches.length) return matches[highlighted]?.label;
  if (decisions.labels.has(position)) return decisions.labels.get(position);
  return decisions.disputes.has(position) ? undefined : items[position].suggested || undefined;
}

function describe(item, label) {
  if (!label) return item.label ? "Drop the image" : "Leave it out";
  if (label === item.label) return `Keep ${label}`;
  return item.label ? `Relabel as ${label}` : `Label as ${label}`;
}

function drawChoices() {
  const item = items[position];
  const rows = matches.map((match, index) => {
    const text = match.isNew ? `New class: ${match.label}` : match.label;
    return element("li", { role: "option", ariaSelected: index === highlighted, value: index }, text);
  });
  byId("matches").replaceChildren(...rows);
  byId("matches").hidden = !rows.length;
  rows[highlighted]?.scrollIntoView({ block: "nearest" });

  const label = chosenLabel();
  const offered = [label, ...(decisions.disputes.get(position) ?? []), item.label, item.suggested, ...item.candidates];
  const choices = [...new Set(offered)].filter(Boolean).slice(0, MOST_CHOICES).map((name) => {
    const ticked = tickedMembers().length;
    const verb = element("small", {}, ticked ? `Label all ${ticked + 1} as ` : describe(item, name).slice(0, -name.length));
    const pictures = (examples.get(name) ?? []).map((src) => element("img", { src, alt: "" }));
    return element("button", { value: name }, element("strong", {}, verb, name), ...pictures);
  });
  byId("classes").replaceChildren(...choices);
  const isDecided = label !== undefined && label === decisions.labels.get(position);
  const action = label === undefined ? "Choose a class" : describe(item, label);
  byId("accept-text").textContent = isDecided ? `As decided: ${action}` : action;
  byId("accept").disabled = label === undefined;
  drawGroupButton();
}

function tickedMembers() {
  return [...byId("members").querySelectorAll("[aria-checked=true]")];
}

function drawGroupButton() {
  const label = chosenLabel();
  const ticked = tickedMembers().length;
  byId("accept-group").disabled = !(label && ticked);
  byId("accept-group-text").textContent =
    label && ticked ? `Label this and ${ticked} ticked as ${label}` : "Tick those of the same class";
}

function drawGroup() {
  const isOpen = (other) => !decisions.labels.has(other) && !decisions.disputes.has(other) && items[other].picture;
  const alike = [...items.keys()].filter((other) => other !== position && items[other].group === items[position].group && isOpen(other));
  const members = alike.slice(0, MOST_MEMBERS).map((other) => {
    const { picture, image } = items[other];
    return element("button", { value: other, title: image, role: "checkbox", ariaChecked: false }, element("img", { src: picture, alt: image }));
  });
  byId("members").replaceChildren(...members);
  byId("group").classList.toggle("empty", !members.length);
}

function drawHeader() {
  const place = position < items.length ? `Image ${count(position + 1)} of ${count(items.length)}. ` : "";
  const leftOut = data.leftOut ? ` ${count(data.leftOut)} more did not fit on this page.` : "";
  const caution = decisions.canKeep ? "" : " This browser does not keep them, so save before you leave.";
  byId("progress").textContent = `${place}${count(decisions.labels.size)} decided.${caution}${leftOut}`;
  byId("undo").disabled = !decisions.steps.length;
  byId("save").classList.toggle("unsaved", !decisions.isSaved);
}

// The line under the header, on what has just happened.
function tell(text, { positions = [], isWarning = false } = {}) {
  byId("last").replaceChildren(...positions.map((each) => element("img", { src: items[each].picture, alt: "" })), text);
  byId("last").classList.toggle("warning", isWarning);
}

function drawItem() {
  const item = items[position];
  const dispute = decisions.disputes.get(position)?.map((label) => label || "left out");
  byId("picture").src = item.picture;
  byId("name").textContent = byId("name").title = item.image;
  byId("reason").textContent = dispute ? `Your files disagree: ${dispute.join(" or ")}.` : item.reason;
  byId("keep").disabled = !item.label;
  drawGroup();
  drawChoices();
  if (items[position + 1]) new Image().src = items[position + 1].picture;
}

function drawEnd() {
  const undecided = items.length - decisions.labels.size;
  const done = items.length ? "Every image is decided." : "There is nothing to review.";
  byId("end-title").textContent = undecided ? `That was the last image. You skipped ${count(undecided)}.` : done;
  byId("resume").hidden = !undecided;
}

function drawDecided() {
  const rows = decisions.inOrder().map(([each, label]) => {
    const item = items[each];
    const picture = element("img", { loading: "lazy", src: item.picture, alt: "" });
    const cells = [picture, element("strong", {}, describe(item, label)), element("span", {}, item.image)];
    return element("li", {}, element("button", { value: each, title: "Look at it again" }, ...cells));
  });
  byId("decided").replaceChildren(...rows);
  const others = decisions.otherRows.length ? `, and ${count(decisions.otherRows.length)} from a loaded file` : "";
  const open = decisions.disputes.size ? `. Not saved until you settle them: ${count(decisions.disputes.size)}` : "";
  byId("saving-title").textContent = `Decisions: ${count(rows.length)} of ${count(items.length)} images${others}${open}`;
}
