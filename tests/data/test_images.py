import numpy as np
import pytest
from PIL import Image, ImageCms

from captioning.data import images
from captioning.data.images import UnreadableImage, find_images, load_image
from tests.support import picture

T = Image.Transpose
STORED_AS = (
    T.FLIP_LEFT_RIGHT,
    T.ROTATE_180,
    T.FLIP_TOP_BOTTOM,
    T.TRANSPOSE,
    T.ROTATE_90,
    T.TRANSVERSE,
    T.ROTATE_270,
)


@pytest.fixture
def photo(tmp_path):
    return picture(tmp_path / "photo.png")


def assert_shows(path, expected):
    found = load_image(path, 999)
    assert (found.mode, found.size) == ("RGB", expected.size)
    assert np.abs(np.asarray(found, float) - np.asarray(expected.convert("RGB"))).mean() < 4


@pytest.mark.parametrize("suffix", [".JPG", ".png", ".webp", ".tif"])
@pytest.mark.parametrize(("orientation", "stored"), list(enumerate(STORED_AS, 2)))
def test_rotated_photographs(photo, tmp_path, orientation, stored, suffix):
    (exif := Image.Exif())[0x0112] = orientation
    options = {} if suffix == ".tif" else {"quality": 98}
    photo.transpose(stored).save(path := tmp_path / f"a{suffix}", exif=exif, **options)
    assert_shows(path, photo)


def test_grey_cmyk_deep_and_float(photo, tmp_path):
    grey = np.array(photo.convert("L"))
    grey[0, :2] = 0, 255
    for name, image in {
        "grey.jpg": Image.fromarray(grey),
        "deep.png": Image.fromarray(grey.astype(np.uint16) * 257),
        "float.tif": Image.fromarray(grey.astype(np.float32) / 255),
    }.items():
        image.save(tmp_path / name)
        assert_shows(tmp_path / name, Image.fromarray(grey))
    photo.convert("CMYK").save(tmp_path / "cmyk.jpg", quality=95)
    assert_shows(tmp_path / "cmyk.jpg", photo)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_shows_a_white_page(tmp_path, mode):
    Image.new("RGBA", (8, 8)).convert(mode).save(tmp_path / "clear.png")
    assert_shows(tmp_path / "clear.png", Image.new("RGB", (8, 8), "white"))


def test_a_colour_profile_is_applied_and_a_broken_one_ignored(photo, tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"temp").replace(b"bXYZ", b"rXYZ").replace(b"temp", b"bXYZ")
    Image.merge("RGB", photo.split()[::-1]).save(tmp_path / "swapped.png", icc_profile=swapped)
    assert_shows(tmp_path / "swapped.png", photo)
    photo.save(tmp_path / "broken.png", icc_profile=b"junk")
    assert_shows(tmp_path / "broken.png", photo)


def test_a_phones_200_megapixels_pass_and_more_are_refused_from_the_header(tmp_path, monkeypatch):
    Image.new("L", (16320, 12240), 128).save(tmp_path / "phone.jpg")
    assert load_image(tmp_path / "phone.jpg", 448).size == (2040, 1530)
    monkeypatch.setattr(images, "MAX_PIXELS", 10**8)
    (tmp_path / "header.jpg").write_bytes((tmp_path / "phone.jpg").read_bytes()[:1000])
    with pytest.raises(UnreadableImage, match=r"header.jpg: it has over 100 megapixels"):
        load_image(tmp_path / "header.jpg", 448)


def test_litter_is_ignored_and_links_do_not_loop(tmp_path):
    for name in ("b.JPG", "sub/a.png", "._b.JPG", ".cache/c.png", "__MACOSX/d.png"):
        picture(tmp_path / name)
    (tmp_path / "Thumbs.db").touch()
    (tmp_path / "sub" / "up").symlink_to(tmp_path)
    assert list(find_images(tmp_path)) == [tmp_path / "b.JPG", tmp_path / "sub" / "a.png"]
