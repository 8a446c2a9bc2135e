// What keys and clicks do. Every decision goes through `decide`, which takes only images that are in view.
// A click that comes sooner than this after an image has appeared was meant for the one before.
const SETTLE_MILLISECONDS = 350;
const zoom = new Zoom(byId("zoom"));
let shownAt = -Infinity;

function firstUndecided(from = 0) {
  while (from < items.length && decisions.labels.has(from)) from += 1;
  return from;
}

function goTo(next) {
  position = Math.min(Math.max(next, 0), items.length);
  decisions.keepTab({ position });
  search.value = "";
  matches = [];
  shownAt = performance.now();
  byId("item").hidden = position === items.length;
  byId("end").hidden = position < items.length;
  drawHeader();
  if (position < items.length) drawItem();
  else drawEnd();
  // A button that was reached by the keyboard keeps the focus, so that Enter presses it again and nothing else.
  if (!document.activeElement.matches("button:enabled")) search.focus();
}

function isInView(picture) {
  const { left, top, right, bottom, height } = picture.getBoundingClientRect();
  const isInWindow = left >= 0 && top >= 0 && right <= innerWidth && bottom <= innerHeight && height >= 24;
  return isInWindow && picture.complete && picture.naturalWidth > 0 && !document.querySelector("dialog[open]");
}

function decide(label, members = []) {
  if (label === undefined || !isInView(byId("picture"))) return;
  const seen = members.filter((member) => isInView(member.firstChild));
  const positions = [position, ...seen.map((member) => Number(member.value))];
  decisions.decide(positions, label);
  document.activeElement.blur(); // on the next image, Enter does what its button says
  tell(`Just decided: ${describe(items[position], label)}${seen.length ? `, for ${positions.length} images` : ""}.`, { positions });
  goTo(firstUndecided(position + 1));
}

function showMatches(list, first) {
  matches = list;
  highlighted = first;
  drawChoices();
}

function tick(members, isTicked) {
  for (const member of members) member.ariaChecked = isTicked;
  drawChoices();
}

async function loadFiles() {
  for (const file of [...byId("file").files]) {
    try {
      const rows = readCsv(await file.text());
      const disputed = decisions.merge(rows);
      const text = disputed ? ` It disagrees on ${count(disputed)}, which are open again.` : "";
      tell(`Loaded ${file.name}. Rows: ${count(rows.length)}.${text}`, { isWarning: disputed > 0 });
    } catch (error) {
      tell(`${file.name} was not loaded: ${error.message}.`, { isWarning: true });
      break;
    }
  }
  byId("file").value = "";
  goTo(decisions.disputes.size ? Math.min(...decisions.disputes.keys()) : firstUndecided());
}

const deciding = {
  accept: () => decide(chosenLabel()),
  "accept-group": () => chosenLabel() && decide(chosenLabel(), tickedMembers()),
  keep: () => decide(items[position].label || undefined),
  drop: () => decide(""),
};
const actions = {
  skip: () => goTo(position + 1),
  back: () => goTo(position - 1),
  resume: () => goTo(firstUndecided()),
  "tick-all": () => tick(byId("members").children, true),
  load: () => byId("file").click(),
  "close-saving": () => byId("saving").close(),
  undo() {
    if (!decisions.steps.length) return;
    goTo(decisions.undo() ?? position);
    tell("Undone.");
  },
  save() {
    drawDecided();
    byId("saving").showModal();
  },
  download() {
    const file = new Blob([decisions.asCsv()], { type: "text/csv" });
    element("a", { href: URL.createObjectURL(file), download: "corrections.csv" }).click();
    decisions.keepTab({ isSaved: true });
    byId("saving").close();
    tell("Saved corrections.csv to your downloads.");
    drawHeader();
  },
};

// The mouse

// `detail` counts the clicks in quick succession, and is 0 when a key pressed the button.
function onDecidingClick(id, action) {
  byId(id).onclick = (event) => {
    const isTooSoon = event.detail > 1 || (event.detail === 1 && performance.now() - shownAt < SETTLE_MILLISECONDS);
    const target = event.target.closest("button, li");
    if (target && !isTooSoon) action(target);
  };
}

for (const [id, action] of Object.entries(actions)) byId(id).onclick = action;
for (const [id, action] of Object.entries(deciding)) onDecidingClick(id, action);
onDecidingClick("classes", (button) => decide(button.value, tickedMembers()));
onDecidingClick("matches", (row) => decide(matches[row.value].label, tickedMembers()));
// After a click, Enter is not for the button that was clicked.
for (const part of document.querySelectorAll("header, main")) {
  part.addEventListener("click", (event) => {
    if (event.detail && document.activeElement.matches("header button, main button")) document.activeElement.blur();
  });
}
byId("members").onclick = (event) => {
  const member = event.target.closest("button");
  if (member) tick([member], member.ariaChecked !== "true");
};
byId("decided").onclick = (event) => {
  const row = event.target.closest("button");
  if (!row) return;
  byId("saving").close();
  goTo(Number(row.value));
};
byId("saving").onclose = () => {
  byId("decided").replaceChildren();
  document.activeElement.blur();
};
byId("stage").onclick = byId("stage").onwheel = (event) => {
  const { naturalWidth, naturalHeight, width, height } = byId("picture");
  if (!naturalWidth || byId("zoom").open) return;
  const scale = Math.min(width / naturalWidth, height / naturalHeight);
  const share = (offset, room, length) => 0.5 + (offset - room / 2) / (length * scale);
  zoom.open(items[position], share(event.offsetX, width, naturalWidth), share(event.offsetY, height, naturalHeight));
};
byId("file").onchange = loadFiles;
search.onclick = () => search.value || showMatches(matches.length ? [] : findMatches(), -1);
search.oninput = () => showMatches(search.value.trim() ? findMatches() : [], 0);

// The keyboard

// Letters, digits and the keys that edit text or scroll never decide anything.
function actionOf(event) {
  const withControl = event.ctrlKey || event.metaKey;
  const key = event.key.toLowerCase();
  if (event.isComposing || byId("zoom").open) return null;
  if (withControl && key === "s") return byId("saving").open ? actions.download : actions.save;
  if (byId("saving").open) return null;
  if (withControl) return search.value ? null : { z: actions.undo, a: actions["tick-all"] }[key];
  if (position === items.length) return { arrowleft: actions.back }[key];
  if (event.altKey) return { KeyK: deciding.keep, KeyX: deciding.drop }[event.code];
  if (key === "enter" && event.shiftKey) return deciding["accept-group"];
  if (key === "enter") return event.target.matches("button") ? null : deciding.accept;
  if (!matches.length) return search.value ? null : { arrowright: actions.skip, arrowleft: actions.back }[key];
  return {
    arrowdown: () => showMatches(matches, (highlighted + 1) % matches.length),
    arrowup: () => showMatches(matches, (Math.max(highlighted, 0) + matches.length - 1) % matches.length),
    escape: () => ((search.value = ""), showMatches([], -1)),
  }[key];
}

document.addEventListener("keydown", (event) => {
  const action = actionOf(event);
  // A key that is held down may move about, but decides only once.
  const isHeld = event.repeat && (event.key === "Enter" || Object.values(deciding).includes(action));
  if (action || isHeld) event.preventDefault();
  if (action && !isHeld) action();
  const isTyping = event.key.length === 1 && event.key !== " " && !(event.ctrlKey || event.metaKey);
  if (!action && isTyping) search.focus();
});

// A page in another tab has decided something. This one stays at its image.
window.addEventListener("storage", (event) => {
  if (!event.key?.startsWith(decisions.prefix)) return;
  decisions.recall();
  drawHeader();
});

window.addEventListener("beforeunload", (event) => {
  if (!decisions.canKeep && !decisions.isSaved) event.preventDefault();
});

tell(decisions.labels.size ? "This browser had kept earlier decisions on these images." : "Each button says what it will record.");
goTo(decisions.position ?? firstUndecided());
