// The decisions so far. The browser keeps each under its item's key. An empty label leaves the image out.
class Decisions {
  constructor(kind, items) {
    this.prefix = `longtail-${kind}-`;
    this.items = items;
    this.labels = new Map(); // by position
    this.disputes = new Map(); // by position, the labels of loaded files that disagree
    this.otherRows = new Map(); // loaded rows of images that this page does not have, which are saved again
    this.steps = []; // for undoing, what each step's positions had before
    this.isSaved = true;
    this.canKeep = true;
    this.recall();
  }

  recall() {
    try {
      this.items.forEach((item, position) => {
        const label = localStorage.getItem(this.prefix + item.key);
        if (label === null) this.labels.delete(position);
        else this.labels.set(position, label);
      });
      this.isSaved = !this.labels.size;
    } catch {
      this.canKeep = false;
    }
  }

  set(position, label) {
    if (label === undefined) this.labels.delete(position);
    else this.labels.set(position, label);
    this.isSaved = false;
    try {
      const key = this.prefix + this.items[position].key;
      if (label === undefined) localStorage.removeItem(key);
      else localStorage.setItem(key, label);
    } catch {
      this.canKeep = false;
    }
  }

  // Takes pairs of a position and its new label, as one step.
  change(pairs) {
    this.steps.push(pairs.map(([position]) => [position, this.labels.get(position)]));
    for (const [position, label] of pairs) this.set(position, label);
  }

  // Returns the position of the first item of the step that was taken back.
  undo() {
    const before = this.steps.pop();
    for (const [position, label] of before) this.set(position, label);
    return before[0][0];
  }

  // Adds the rows of a saved file. An image on which it disagrees with the page is open again. Returns how many are.
  merge(rows) {
    const positionOf = new Map(this.items.map((item, position) => [item.image, position]));
    const changes = new Map();
    for (const row of rows) {
      const position = positionOf.get(row.image);
      const own = this.labels.get(position);
      if (position === undefined) {
        this.otherRows.set(row.image, row);
      } else if (own === undefined ? !this.disputes.has(position) : own === row.label) {
        changes.set(position, row.label);
      } else {
        const labels = [...(this.disputes.get(position) ?? []), own ?? row.label, row.label];
        this.disputes.set(position, [...new Set(labels)]);
        changes.set(position, undefined);
      }
    }
    if (changes.size) this.change([...changes]);
    return [...changes.values()].filter((label) => label === undefined).length;
  }

  inOrder() {
    return [...this.labels].sort(([a], [b]) => a - b);
  }

  asCsv() {
    const own = this.inOrder().map(([position, label]) => {
      const item = this.items[position];
      const settles = item.is_disputed || this.disputes.has(position) ? "true" : "";
      return { image: item.image, label, ...item.origin, settles };
    });
    return writeCsv([...this.otherRows.values(), ...own]);
  }
}
