// The decisions so far. An empty label leaves the image out.
//
// Each item has an entry: its `label` if it is decided, the `opinions` of files that have disagreed on it, and whether
// its label `settles` a disagreement. The browser keeps an entry under its item's key, for any page that has that item.
// It keeps the rest for this page alone.
class Decisions {
  constructor(kind, pageKey, items) {
    this.prefix = `longtail-${kind}-`;
    this.pageKey = `${this.prefix}page-${pageKey}`;
    this.items = items;
    this.entries = new Map(); // by position
    this.labels = new Map(); // by position
    this.disputes = new Map(); // by position, the opinions on items that are open again
    this.otherRows = []; // loaded rows of images that this page does not have, which are saved again
    this.steps = []; // for undoing: what each step's positions had before, and how many other rows there were
    this.isSaved = true;
    this.position = undefined;
    this.canKeep = true;
    this.recall();
  }

  // Runs something that uses the browser's storage, which may be off or full.
  withStorage(action) {
    try {
      action();
    } catch {
      this.canKeep = false;
    }
  }

  recall() {
    this.withStorage(() => {
      this.items.forEach((item, position) => {
        const label = localStorage.getItem(this.prefix + item.key) ?? undefined;
        this.hold(position, { ...JSON.parse(localStorage.getItem(`${this.prefix}${item.key}-dispute`)), label });
      });
      this.otherRows = JSON.parse(localStorage.getItem(this.pageKey)) ?? [];
      Object.assign(this, { isSaved: !this.labels.size }, JSON.parse(sessionStorage.getItem(this.pageKey)));
    });
  }

  // What belongs to this tab: its place, and the steps that it can undo.
  keepTab(changes) {
    Object.assign(this, changes);
    const { position, steps, isSaved } = this;
    this.withStorage(() => sessionStorage.setItem(this.pageKey, JSON.stringify({ position, steps, isSaved })));
  }

  hold(position, entry) {
    this.entries.set(position, entry);
    if (entry.label === undefined) this.labels.delete(position);
    else this.labels.set(position, entry.label);
    if (entry.label === undefined && entry.opinions) this.disputes.set(position, entry.opinions);
    else this.disputes.delete(position);
  }

  entry(position) {
    return this.entries.get(position) ?? {};
  }

  write(pairs, otherRows) {
    const store = (key, value) =>
      this.withStorage(() => (value === undefined ? localStorage.removeItem(key) : localStorage.setItem(key, value)));
    for (const [position, entry] of pairs) {
      const { label, opinions, settles } = entry;
      this.hold(position, entry);
      store(this.prefix + this.items[position].key, label);
      store(`${this.prefix}${this.items[position].key}-dispute`, opinions || settles ? JSON.stringify({ opinions, settles }) : undefined);
    }
    if (otherRows.length !== this.otherRows.length) store(this.pageKey, JSON.stringify(otherRows));
    this.otherRows = otherRows;
    this.keepTab({ isSaved: false });
  }

  // Takes pairs of a position and its new entry, as one step.
  change(pairs, otherRows = this.otherRows) {
    this.steps.push({ before: pairs.map(([position]) => [position, this.entry(position)]), otherRows: this.otherRows.length });
    this.write(pairs, otherRows);
  }

  decide(positions, label) {
    this.change(
      positions.map((position) => {
        const { opinions, settles } = this.entry(position);
        return [position, { label, opinions, settles: Boolean(settles || opinions || this.items[position].is_disputed) }];
      }),
    );
  }

  // Returns the position of the first item of the step that was taken back.
  undo() {
    const { before, otherRows } = this.steps.pop();
    this.write(before, this.otherRows.slice(0, otherRows));
    return before[0]?.[0];
  }

  // Adds the rows of a saved file. An image on which it has a new opinion is open again. Returns how many are.
  merge(rows) {
    const positionOf = new Map(this.items.map((item, position) => [item.image, position]));
    const changes = new Map();
    const otherRows = [...this.otherRows];
    const known = new Set(otherRows.map((row) => JSON.stringify([row.image, row.label])));
    // Within one file, a later row overrules an earlier one.
    for (const row of new Map(rows.map((each) => [each.image, each])).values()) {
      const position = positionOf.get(row.image);
      if (position !== undefined) {
        const entry = Decisions.merged(this.entry(position), row);
        if (entry) changes.set(position, entry);
      } else if (!known.has(JSON.stringify([row.image, row.label]))) {
        otherRows.push(row);
      }
    }
    if (changes.size || otherRows.length > this.otherRows.length) this.change([...changes], otherRows);
    return [...changes.values()].filter((entry) => entry.label === undefined).length;
  }

  // Returns an entry with a row's opinion added, or nothing if that changes nothing.
  static merged({ label, opinions, settles }, row) {
    const rowSettles = !["", "false", "no", "0"].includes((row.settles ?? "").trim().toLowerCase());
    const agrees = label === undefined ? !opinions || rowSettles : label === row.label;
    if (agrees) return label === undefined || (rowSettles && !settles) ? { label: row.label, opinions, settles: rowSettles } : undefined;
    if (opinions?.includes(row.label) && !rowSettles) return undefined;
    return { opinions: [...new Set([...(opinions ?? []), label ?? row.label, row.label])] };
  }

  inOrder() {
    return [...this.labels].sort(([a], [b]) => a - b);
  }

  asCsv() {
    const own = this.inOrder().map(([position, label]) => {
      const item = this.items[position];
      return { image: item.image, label, ...item.origin, settles: this.entry(position).settles ? "true" : "" };
    });
    return writeCsv([...this.otherRows, ...own]);
  }
}
