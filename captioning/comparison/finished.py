"""One finished run as a report sees it: its scores and captions on one split, by one read-out."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from captioning.config.settings import Settings
from captioning.data.tokenizers import scored
from captioning.evaluation import statistics
from captioning.evaluation.scoring import all_scores, prepare_references
from captioning.evaluation.splits import evaluate, open_split
from captioning.inference.captioner import load
from captioning.model import has_marginal
from captioning.runs.folder import Run
from captioning.runs.formats import read_record, write_record
from captioning.runs.naming import safe
from captioning.system import plugins
from captioning.system.console import log
from captioning.system.errors import CaptioningError
from captioning.system.files import content_hash

ReportSplit = Literal["val", "test"]
SPLIT_NAMES = {"val": "validation", "test": "test"}


@dataclass(eq=False)
class FinishedRun:
    """A finished run. `scores` and `images` are empty until `read_scores` has been called."""

    run: Run
    arm: str
    settings: Settings
    summary: dict[str, Any]
    split: ReportSplit
    scores: dict[str, Any]
    images: list[dict[str, Any]]  # each image's caption, references and attention maps
    evaluation: str  # how the names of its files in eval/ begin, such as test or val-sample
    is_other_readout: bool = False  # whether it is decoded by another read-out than its own
    parent: "FinishedRun | None" = None  # the run it was fine-tuned from, if that is reported too

    @classmethod
    def open(cls, run: Run, arm: str, split: ReportSplit) -> "FinishedRun":
        return cls(run, arm, run.settings(), run.summary(), split, {}, [], split)

    @property
    def size(self) -> int:
        """The number of training images."""
        return self.summary["train_images"]

    @cached_property
    def image_scores(self) -> dict[str, np.ndarray]:
        """For each metric, a value for each image, whose mean is the score of the whole split."""
        return statistics.image_scores(np.array([image["tally"] for image in self.images]))

    def record(self, name: str) -> dict[str, Any] | None:
        """Returns what `evaluate` or `faithfulness` saved, unless the model has changed since."""
        file, model = self.run.evaluations / f"{self.evaluation}-{name}.json", self.run.model_file
        if not file.exists():
            return None
        record = read_record(file)
        return None if model.exists() and record.get("model") != content_hash(model) else record

    def read_scores(self, trust: bool) -> None:
        """Reads the run's scores and captions.

        Training saves only those of the test split, by the model's own read-out. Any others are
        computed the first time, and then kept in the run's eval/ folder.
        """
        if self.evaluation == "test":
            scores = self.summary["test"]
        else:
            scores = self.record("scores") or self._evaluate(trust)
        self._keep(scores, self.run)

    def read_scores_as_parent_of(self, child: "FinishedRun", trust: bool) -> None:
        """Reads this model's scores on the images of `child`, a run that was fine-tuned from it."""
        if self.split == "test":
            self.evaluation = "start"
            self._keep(child.summary["start"]["test"], child.run)
            if "meteor" not in self.scores and self._has_meteor:
                self.scores = self.scores | self._meteor_of_stored_captions(child)
            return
        self.evaluation = "start-val"
        log.info("Scoring %s on the validation images of %s.", self.run.folder, child.run.folder)
        tuned, start = (load(result.run.folder, trust=trust) for result in (child, self))
        start.settings = replace(start.settings, no_repeat=tuned.settings.no_repeat)  # as on test
        evaluation = replace(
            open_split(tuned, child.run.folder, "val"),
            model=start,
            stem=child.run.evaluations / self.evaluation,
            beam=start.settings.beam,
            readout=start.settings.readout,
        )
        evaluation.cache.fill({photo.key: photo.path for photo in evaluation.photos})
        self._keep(evaluation.scores(self._has_meteor), child.run)

    def with_readout(self, readout: str, trust: bool) -> "FinishedRun | None":
        """Returns the same model decoded by `readout`, as an arm of its own.

        Returns None if that is the model's own read-out, or one that the model does not have.
        """
        if readout == self.settings.readout:
            return None
        other = replace(
            self,
            arm=f"{self.arm}-{readout}",
            settings=replace(self.settings, readout=readout),
            evaluation=f"{self.split}-{safe(readout)}",
            is_other_readout=True,
            parent=None,
        )
        if readout == "marginal" and not (other.record("scores") or self._has_marginal(trust)):
            return None
        other.read_scores(trust)
        return other

    def _has_marginal(self, trust: bool) -> bool:
        if self.settings.attention == "hard":  # only then is the decoder imported
            plugins.require_trust(self.run.folder, [self.settings.decoder], trust)
        return has_marginal(self.settings)

    @property
    def _has_meteor(self) -> bool:
        """Whether the run was scored with METEOR, which is slow and can be turned off."""
        return "meteor" in self.summary["test"]

    def _meteor_of_stored_captions(self, child: "FinishedRun") -> dict[str, float]:
        """Returns a starting model's METEOR, where `child` was trained and scored without it."""
        file = child.run.evaluations / f"{self.evaluation}-meteor.json"
        model = {"model": child.summary["start"]["model"]}
        saved = read_record(file) if file.exists() else {}
        if saved.get("model") == model["model"]:
            return {"meteor": saved["meteor"]}
        tokenizer = self.settings.tokenizer
        references = prepare_references([image["references"] for image in self.images], tokenizer)
        captions = [scored(image["words"], tokenizer) for image in self.images]
        scores = all_scores(captions, references, meteor=True)[0]
        if "meteor" not in scores:
            return {}
        write_record(file, model | {"meteor": scores["meteor"]})
        return {"meteor": scores["meteor"]}

    def _evaluate(self, trust: bool) -> dict[str, Any]:
        folder, readout = self.run.folder, self.settings.readout
        split = SPLIT_NAMES[self.split]
        log.info("Scoring %s on the %s images, with --readout %s.", folder, split, readout)
        other = readout if self.is_other_readout else None
        return evaluate(folder, self.split, readout=other, trust=trust, meteor=self._has_meteor)

    def _keep(self, scores: dict[str, Any], holder: Run) -> None:
        """Stores `scores`, and the captions that go with them from the eval/ of `holder`."""
        if "cider" not in scores:
            split = SPLIT_NAMES[self.split]
            raise CaptioningError(
                f"{self.run.folder} has no {split} scores, as its {split} images have no captions."
                + (" Report on it with --split val." if self.split == "test" else "")
            )
        self.scores = scores
        self.images = sorted(holder.details(self.evaluation), key=lambda x: str(x["image_id"]))
