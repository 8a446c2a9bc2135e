// The decisions so far, as a list of steps that the browser keeps. A step gives one label to some items.
// An empty label drops them.
class Decisions {
  constructor(pageId) {
    this.key = `longtail-review-${pageId}`;
    this.canKeep = true;
    this.load();
  }

  load() {
    let kept = null;
    try {
      kept = JSON.parse(localStorage.getItem(this.key));
    } catch {
      this.canKeep = false;
    }
    this.steps = kept?.steps ?? [];
    this.isSaved = kept?.isSaved ?? true;
    this.replay();
  }

  replay() {
    this.labels = new Map(this.steps.flatMap(([label, positions]) => positions.map((position) => [position, label])));
  }

  keep(isSaved) {
    this.isSaved = isSaved;
    try {
      localStorage.setItem(this.key, JSON.stringify({ steps: this.steps, isSaved }));
    } catch {
      this.canKeep = false;
    }
  }

  decide(label, positions) {
    this.steps.push([label, positions]);
    for (const position of positions) this.labels.set(position, label);
    this.keep(false);
  }

  // Returns the position of the first item of the step that was taken back.
  undo() {
    const [, positions] = this.steps.pop();
    this.replay();
    this.keep(false);
    return positions[0];
  }

  asCsv(items) {
    const rows = [...this.labels].sort(([a], [b]) => a - b).map(([position, label]) => [items[position].image, label]);
    return [["image", "label"], ...rows].map((row) => `${row.map(csvCell).join(",")}\n`).join("");
  }
}

// As in all of Longtail's tables, an apostrophe keeps a spreadsheet from running text as a formula.
function csvCell(text) {
  const isNumber = /^[-+]?\d+(\.\d+)?([eE][-+]?\d+)?$/.test(text);
  const safe = /^'*[=+\-@\t\r]/.test(text) && !isNumber ? `'${text}` : text;
  return /[",\r\n]/.test(safe) ? `"${safe.replaceAll('"', '""')}"` : safe;
}
