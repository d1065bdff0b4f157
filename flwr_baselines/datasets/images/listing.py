"""Lists the images under a folder, with the class, split and site of each."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from flwr_baselines.datasets.common import rules
from flwr_baselines.datasets.common.account import LEFT_OUT, Account, FileEntry, Guess, LeftOut
from flwr_baselines.datasets.common.dataset import TEST, TRAIN, USES
from flwr_baselines.datasets.common.names import class_name, in_class_order, split_of
from flwr_baselines.errors import InputError

_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir"}


class Item(NamedTuple):
    path: Path
    label: str
    use: int = TRAIN
    owner: int = 0


class Listing:
    """The images found under a folder. `notes` tells the user what was skipped."""

    def __init__(self) -> None:
        self.pool: list[Item] = []
        """All the images that the clients hold."""
        self.test: list[Item] = []
        self.by_site = False
        self.site_names: list[str] = []
        self.unused: list[Path] = []
        self._not_images: list[Path] = []
        self._beside_splits: list[Path] = []
        self._doubts: list[str] = []
        self._endings = image_endings()

    def add_root(self, base: Path, by_site: bool) -> None:
        inside, splits = _subfolders(base), _splits_in(base)
        sites = [inside[n] for n in in_class_order(n for n in inside if not split_of(n))]
        # Unless `by_site` says so, a folder is a site rather than a class only if it has a train/.
        if TRAIN in splits or not (by_site or any(TRAIN in _splits_in(site) for site in sites)):
            items = self._site(base, 0)
            self.pool = [item for item in items if item.use != TEST]
            self.test = [item for item in items if item.use == TEST]
            return
        self.by_site, self.site_names = bool(sites), [class_name(site.name) for site in sites]
        for owner, site in enumerate(sites):
            self.pool += (own := self._site(site, owner))
            if not any(item.use == TRAIN for item in own):
                raise InputError(f"the site {site} has no training images")
        central = splits.get(TEST, [])
        self.test = [item for each in central for item in self.classes(each, TEST, len(sites))]
        self.test = self.test if central else [item for item in self.pool if item.use == TEST]
        self._pass_over(base, but=[*sites, *central])

    def classes(self, parent: Path, use: int, owner: int) -> list[Item]:
        items = []
        for entry in _entries(parent):
            label = class_name(_name(entry))
            for path in _files(entry):
                if path.suffix.lower() not in self._endings:
                    self._not_images.append(path)
                elif not entry.is_dir():
                    raise InputError(f"{path} has no class; move it into {parent.name}/<class>/")
                else:
                    items.append(Item(path, label, use, owner))
        return items

    @property
    def notes(self) -> list[str]:
        notes = self._doubts[:1]
        if others := [p for p in self._not_images if p.suffix.lower() not in (".txt", ".md")]:
            notes.append(f"Skipped {len(others)} files that are not images, such as {others[0]}.")
        if self.unused:
            rest = f" and {len(self.unused) - 10:,} more" * (len(self.unused) > 10)
            named = ", ".join(map(str, self.unused[:10]))
            notes.append(f"Not used, being in no split that is read: {named}{rest}.")
        return notes

    def account(self, root: Path) -> Account:
        """Returns what was read, listed by each split's folder. Each file counts as a row."""
        names, folders = {use: name for name, use in USES.items()}, Counter[tuple[Path, int]]()
        for item in {item.path: item for item in (*self.pool, *self.test)}.values():
            folders[_split_folder(item.path, root), item.use] += 1
        files = [FileEntry(str(path), names[use], rows) for (path, use), rows in folders.items()]
        for path in (*self.unused, *self._beside_splits):
            files.append(FileEntry(str(path), LEFT_OUT, reason="it is in no split that is read"))
        account = Account(files)
        if skipped := len(self._not_images):
            files.append(
                FileEntry(
                    f"{self._not_images[0]} and the like", LEFT_OUT, skipped, reason="no image"
                )
            )
            account.left_out.append(LeftOut(skipped, "no image"))
        layout = "sites" if self.by_site else "classes or splits"
        account.guesses.append(Guess(f"The folders in {root} are {layout}", "partition.kind"))
        return account

    def _site(self, root: Path, owner: int) -> list[Item]:
        if not (splits := _splits_in(root)):
            self._doubt_classes(root)
            return self.classes(root, TRAIN, owner)
        folders = [(use, folder) for use in sorted(splits) for folder in splits[use]]
        self._pass_over(root, but=[folder for _, folder in folders])
        return [item for use, folder in folders for item in self.classes(folder, use, owner)]

    def _pass_over(self, parent: Path, but: Collection[Path]) -> None:
        for path in sorted({Path(entry.path) for entry in _entries(parent)} - {*but}):
            if path.is_dir() or path.suffix.lower() in self._endings:
                self.unused.append(path)
            else:
                self._beside_splits.append(path)

    def _doubt_classes(self, root: Path) -> None:
        holders = defaultdict(list)
        for name, folder in _subfolders(root).items():
            for inner in _subfolders(folder):
                holders[inner].append(name)
        if len(shared := [inner for inner, names in holders.items() if len(names) > 1]) > 1:
            self._doubts.append(
                f"{' and '.join(holders[shared[0]][:2])} in {root} are read as classes, although "
                f"each has a folder {shared[0]}. Name splits train, val and test; for sites, set "
                "partition.kind to natural."
            )


def files_under(folder: Path) -> list[Path]:
    """Lists the files at any depth, sorted by name, without hidden files and system litter."""
    return [path for entry in _entries(folder) for path in _files(entry)]


def image_endings() -> set[str]:
    return {ending for ending, kind in Image.registered_extensions().items() if kind in Image.OPEN}


def _split_folder(image: Path, root: Path) -> Path:
    parts = image.parts[len(root.parts) : -1][:2]
    depth = next((k + 1 for k, name in enumerate(parts) if split_of(name)), 0)
    return root.joinpath(*parts[:depth])


def _subfolders(parent: Path) -> dict[str, Path]:
    return {_name(entry): Path(entry.path) for entry in _entries(parent) if entry.is_dir()}


def _splits_in(parent: Path) -> dict[int, list[Path]]:
    splits: dict[int, list[Path]] = {}
    for name, path in _subfolders(parent).items():
        if split := split_of(name):
            earlier = [] if rules.are_first() else splits.get(USES[split], [])
            splits[USES[split]] = [*earlier, path]
    return splits


def _name(entry: os.DirEntry[str]) -> str:
    """Returns the entry's name in Unicode NFC, as macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", entry.name)


def _entries(parent: Path) -> list[os.DirEntry[str]]:
    with os.scandir(parent) as entries:
        wanted = [e for e in entries if e.name[0] != "." and e.name.lower() not in _LITTER]
    return sorted(wanted, key=_name)


def _files(entry: os.DirEntry[str]) -> list[Path]:
    if entry.is_dir():
        return [path for inner in _entries(Path(entry.path)) for path in _files(inner)]
    if not entry.is_file():
        raise InputError(f"{entry.path} is a link to nothing; mend or remove it")
    return [Path(entry.path)]
