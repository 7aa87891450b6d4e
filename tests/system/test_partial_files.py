"""Half-written files are cleared away, but not while they are being written."""

import os
import shutil

from PIL import Image

from captioning.system import files


def test_a_file_that_is_still_being_written_is_spared(tmp_path):
    with files.atomic(tmp_path / "a.png") as temporary:
        Image.new("L", (1, 1)).save(temporary)
        shutil.copy(temporary, elsewhere := tmp_path / ".partial-otherhost-1-0.png")
        files.remove_partial_files(tmp_path)
        assert len(list(tmp_path.iterdir())) == 2
        os.utime(elsewhere, (0, 0))
        files.remove_partial_files(tmp_path)
    assert os.listdir(tmp_path) == ["a.png"]
