"""Training images that stay decoded while there is room, since decoding one costs more than cropping it."""

import mmap
import os

import numpy as np
from PIL import Image

from storage.cache.images import CachedImages, Resized
from storage.images import decode
from storage.machine import memory_limit, usable_cores
from trainables.worker import Worker

# Of the memory that goes with a worker's cores
SHARE_OF_MEMORY = 0.15


def room_for_images(worker: Worker) -> int:
    """Give the bytes that one worker may fill with decoded images."""
    if not hasattr(os, "sysconf"):
        return 0
    memory = min(memory_limit(), os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return int(SHARE_OF_MEMORY * memory * min(1, worker.threads / usable_cores()))


def _slot_bytes(form: Resized) -> int:
    """Leave room for a photograph of 16:9. The part of a slot that is never written takes no memory."""
    return 3 * form.side**2 * 16 // 9


def images_that_stay_decoded(form: Resized, room: int) -> int:
    """Count the images that there is room for."""
    return room // _slot_bytes(form)


class DecodedImages:
    """The first images each have a slot in memory that forked loaders share, and fill it when they are first read."""

    def __init__(self, images: CachedImages, room: int) -> None:
        assert isinstance(images.form, Resized)
        self._images = images
        self._slot_bytes = _slot_bytes(images.form)
        slots = min(len(images), images_that_stay_decoded(images.form, room))
        self._pixels = shared_bytes(slots * self._slot_bytes).reshape(slots, self._slot_bytes)
        self._sizes = shared_bytes(8 * slots).view(np.int32).reshape(slots, 2)

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, position: int) -> Image.Image:
        has_slot = position < len(self._sizes)
        width, height = self._sizes[position].tolist() if has_slot else (0, 0)
        if width and height:
            return Image.fromarray(self._pixels[position, : height * width * 3].reshape(height, width, 3))
        image = decode(self._images[position])
        length = image.width * image.height * 3
        if has_slot and length <= self._slot_bytes:
            self._pixels[position, :length] = np.asarray(image).ravel()
            # This comes last, since it tells other processes that the slot is filled.
            self._sizes[position] = image.size
        return image


def shared_bytes(size: int) -> np.ndarray:
    """Allocate memory that forked processes share. It does not count against /dev/shm."""
    return np.frombuffer(mmap.mmap(-1, size), np.uint8) if size else np.zeros(0, np.uint8)
