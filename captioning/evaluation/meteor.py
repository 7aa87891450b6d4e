"""METEOR 1.5, from the jar in pycocoevalcap. nltk's function of that name is another metric."""

import importlib.util
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from captioning.console import log, waiting
from captioning.evaluation.metrics import Words


def meteor(captions: Sequence[Words], references: Sequence[Sequence[Words]]) -> dict[str, float]:
    """`{"meteor": score}`; or nothing, if the extra is not installed or Java fails."""
    package = importlib.util.find_spec("pycocoevalcap")
    if os.environ.get("CAPTIONING_METEOR") == "0" or package is None:
        return {}
    if not shutil.which("java"):
        log.warning("METEOR is left out: it needs Java, and `java` is not on the PATH.")
        return {}
    jar = Path(next(iter(package.submodule_search_locations or [])), "meteor", "meteor-1.5.jar")
    most = max(map(len, references))  # the jar wants equal counts, and takes each image's best
    repeated = [image[n % len(image)] for image in references for n in range(most)]
    title = "Computing METEOR in Java, for some 20 seconds; CAPTIONING_METEOR=0 leaves it out"
    with waiting(title), tempfile.TemporaryDirectory() as folder:
        for name, lines in (("captions", captions), ("references", repeated)):
            text = "".join(" ".join(words) + "\n" for words in lines)
            Path(folder, name).write_text(text, encoding="utf-8")
        java = ["java", "-Xmx2G", "-Duser.language=en", "-Duser.country=US", "-jar", str(jar)]
        options = ["captions", "references", "-r", str(most), "-l", "en", "-norm", "-q"]
        # Left to itself, the jar loses this table when its path holds a space.
        options += ["-a", str(jar.parent / "data" / "paraphrase-en.gz")]
        try:
            done = subprocess.run(
                java + options,
                cwd=folder,
                capture_output=True,
                check=True,
                timeout=120 + len(captions),
            )
            return {"meteor": 100 * float(done.stdout.split()[-1])}
        except (OSError, subprocess.SubprocessError, ValueError, IndexError) as error:
            cause = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip()[-200:]
            log.warning("METEOR is left out: Java failed (%s).", cause or error)
            return {}
