// The whole frame at its own detail. The wheel zooms, dragging moves it, and a click closes it.
class Zoom {
  constructor(dialog) {
    this.dialog = dialog;
    this.frame = dialog.querySelector("#frame");
    this.picture = dialog.querySelector("#original");
    this.box = dialog.querySelector("#box");
    dialog.onwheel = (event) => {
      event.preventDefault();
      this.scaleBy(event.deltaY < 0 ? 1.25 : 0.8, event.clientX, event.clientY);
    };
    dialog.onpointerdown = () => (this.dragged = 0);
    dialog.onpointermove = (event) => {
      if (!event.buttons) return;
      this.dragged += Math.abs(event.movementX) + Math.abs(event.movementY);
      this.place(this.scale, this.left + event.movementX, this.top + event.movementY);
    };
    dialog.onclick = (event) => (event.target.closest("button") || this.dragged < 5) && dialog.close();
  }

  // `x` and `y` are the shares of the picture at which to look closer. A box's frame opens whole.
  open(item, x, y) {
    const frames = [...item.frames];
    this.frame.hidden = true;
    this.picture.onerror = () => frames.length && (this.picture.src = frames.shift());
    this.picture.onload = () => {
      const { naturalWidth: width, naturalHeight: height } = this.picture;
      this.whole = Math.min(innerWidth / width, innerHeight / height);
      if (item.box.length) [x, y] = [0.5, 0.5];
      const scale = item.box.length ? this.whole : Math.max(1, 1.5 * this.whole);
      this.place(scale, innerWidth / 2 - x * width * scale, innerHeight / 2 - y * height * scale);
      this.frame.hidden = false;
    };
    this.picture.src = frames.shift();
    this.box.hidden = !item.box.length;
    const [left, top, width, height] = item.box.map((share) => `${100 * share}%`);
    Object.assign(this.box.style, { left, top, width, height });
    this.dialog.showModal();
  }

  scaleBy(factor, x, y) {
    const scale = Math.min(Math.max(this.scale * factor, this.whole), Math.max(8, 4 * this.whole));
    const change = scale / this.scale;
    this.place(scale, x - (x - this.left) * change, y - (y - this.top) * change);
  }

  place(scale, left, top) {
    const width = this.picture.naturalWidth * scale;
    const height = this.picture.naturalHeight * scale;
    const inView = (start, length, room) => (length < room ? (room - length) / 2 : Math.min(0, Math.max(start, room - length)));
    Object.assign(this, { scale, left: inView(left, width, innerWidth), top: inView(top, height, innerHeight) });
    Object.assign(this.frame.style, { left: `${this.left}px`, top: `${this.top}px`, width: `${width}px`, height: `${height}px` });
  }
}
