"""METEOR 1.5 (Denkowski and Lavie 2014), computed by the Java program that pycocoevalcap ships."""

import importlib.util
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import regex

from captioning.evaluation.metrics import Words
from captioning.system.console import log, waiting


def meteor_score(
    captions: Sequence[Words], references: Sequence[Sequence[Words]]
) -> dict[str, float]:
    """Returns `{"meteor": score}`, or an empty dict if METEOR cannot be computed here."""
    title = "METEOR takes some 20 seconds; --no-meteor or CAPTIONING_METEOR=0 leaves it out"
    output = run_meteor(captions, references, "-q", title)
    try:
        return {} if output is None else {"meteor": 100 * float(output.split()[-1])}
    except (ValueError, IndexError) as error:
        log.warning("METEOR is left out: Java failed (%s).", error)
        return {}


def run_meteor(
    captions: Sequence[Words], references: Sequence[Sequence[Words]], option: str, title: str
) -> str | None:
    """Returns what the program prints under `option`, or None if it cannot be used here.

    `title` is shown to the user while it runs.
    """
    package = importlib.util.find_spec("pycocoevalcap")
    if package is None:
        return None
    text = " ".join(word for image in (captions, *references) for words in image for word in words)
    if 100 * len(regex.findall(r"[^\P{L}\p{Latin}]", text)) > len(text):
        log.info("METEOR is left out: it is for English, and drops the letters of other scripts.")
        return None
    if not shutil.which("java"):
        log.warning("METEOR is left out: it needs Java, and `java` is not on the PATH.")
        return None
    jar = Path(next(iter(package.submodule_search_locations or [])), "meteor", "meteor-1.5.jar")
    most = max(map(len, references))  # METEOR needs equal counts, and a repeat changes no score
    repeated = [image[n % len(image)] for image in references for n in range(most)]
    with waiting(title), tempfile.TemporaryDirectory() as folder:
        for name, lines in (("captions", captions), ("references", repeated)):
            text = "".join(" ".join(words) + "\n" for words in lines)
            Path(folder, name).write_text(text, encoding="utf-8")
        java = ["java", "-Xmx2G", "-Duser.language=en", "-Duser.country=US", "-jar", str(jar)]
        options = ["captions", "references", "-r", str(most), "-l", "en", "-norm", option]
        # METEOR cannot find its paraphrase table by itself if the path holds a space.
        options += ["-a", str(jar.parent / "data" / "paraphrase-en.gz")]
        try:
            done = subprocess.run(
                java + options,
                cwd=folder,
                capture_output=True,
                check=True,
                timeout=120 + len(captions),
            )
        except (OSError, subprocess.SubprocessError) as error:
            cause = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip()[-200:]
            log.warning("METEOR is left out: Java failed (%s).", cause or error)
            return None
    return done.stdout.decode(errors="replace")
