"""The files of `captioning caption --overlay`, of which none takes another's place."""

import hashlib
import itertools
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from captioning import files
from captioning.result import Caption, MapName
from captioning.runs import models
from captioning.viz import overlays

MARK = "show-attend-tell model"  # in a PNG's text, with a hash of where the model is


class Overlays:
    def __init__(self, folder: Path, model: str, map: MapName, gif: bool) -> None:
        self.folder, self.map, self.gif = folder, map, gif
        self.written: list[Path] = []
        self._label = files.fit_name(models.labels([model])[0])[:20]
        self._mark = hashlib.sha256(bytes(models.model_file(model).resolve())).hexdigest()[:16]
        self._taken: set[str] = set()

    def draw(self, photo: Path, result: Caption) -> None:
        path = self._free(f"{files.fit_name(photo.stem)}-{self.map}")
        (text := PngInfo()).add_text(MARK, self._mark)
        overlays.save(path, result.overlay(map=self.map), pnginfo=text)
        if self.gif:
            result.save_gif(path.with_suffix(".gif"), map=self.map)
        self.written.append(path)

    def _free(self, name: str) -> Path:
        """a/1.jpg and b/1.jpg get a number, also where the disk ignores case.

        Where another model has drawn this photograph, this one's name is added.
        """
        if self._is_anothers(self.folder / f"{name}.png"):
            name += f"-{self._label}"
        numbered = (f"{name}-{number}" for number in itertools.count(2))
        paths = (self.folder / f"{stem}.png" for stem in itertools.chain([name], numbered))
        path = next(
            path
            for path in paths
            if path.name.casefold() not in self._taken and not self._is_anothers(path)
        )
        self._taken.add(path.name.casefold())
        return path

    def _is_anothers(self, path: Path) -> bool:
        try:
            with Image.open(path) as picture:
                return picture.info.get(MARK, self._mark) != self._mark
        except OSError:
            return False
