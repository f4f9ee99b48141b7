from random import Random

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image, ImageDraw

from lookalike.embedding.options import EmbedOptions
from lookalike.images.decoding import content_hash, opacity, open_image
from lookalike.training.cutouts import cut_out
from lookalike.training.examples import Examples
from lookalike.training.making import make_scenes
from lookalike.training.scenes import SIDE, altered, scene
from tests.support.pictures import encoded, picture, write_files

RED, GREEN, BLUE = (220, 20, 20), (10, 230, 10), (20, 20, 220)
FADING = Image.linear_gradient("L").resize((200, 200)).point(lambda level: 240 - level // 4).convert("RGB")


def studio(colour, backdrop="white", box=(50, 30, 149, 169)):
    """A box with a white label."""
    photo = Image.new("RGB", (200, 200), backdrop) if isinstance(backdrop, str) else backdrop.copy()
    ImageDraw.Draw(photo).rectangle(box, colour)
    ImageDraw.Draw(photo).rectangle((85, 85, 114, 114), "white")
    return photo


def share_of(image, colour):
    pixels = np.asarray(image, float) + 1
    lengths = np.linalg.norm(pixels, axis=2)
    return np.mean((pixels @ colour / lengths / np.linalg.norm(colour) > 0.99) & (lengths > 80))


@pytest.mark.parametrize("backdrop", ["white", "black", "lightblue", FADING], ids=["white", "black", "blue", "fading"])
def test_a_product_is_cut_out_of_any_plain_background_with_its_label(backdrop):
    cutout = cut_out(studio(RED, backdrop))
    assert cutout.size == pytest.approx((100, 140), abs=4)
    assert np.asarray(cutout)[5:-5, 5:-5, 3].min() == 255


def test_a_product_that_touches_two_edges_is_cut_out():
    assert cut_out(studio(RED, box=(60, 0, 139, 199))).size == pytest.approx((80, 200), abs=4)


@pytest.mark.parametrize("photo", [picture(), Image.new("RGB", (64, 64), "white"), Image.new("RGB", (1, 1))])
def test_a_busy_or_empty_photo_is_altered_instead(photo):
    assert cut_out(photo) is None
    assert altered(photo, Random(0)).size == (SIDE, SIDE)


def test_every_scene_shows_its_product_and_no_two_are_alike():
    product, other = cut_out(studio(RED)), cut_out(studio(BLUE))
    scenes = [scene(product, [other], Random(seed)) for seed in range(20)]
    assert min(share_of(each, RED) for each in scenes) > 0.03
    assert (
        np.mean([share_of(each, RED) for each in scenes]) > 4 * np.mean([share_of(each, BLUE) for each in scenes]) > 0
    )
    assert len({each.tobytes() for each in scenes}) == 20


def test_scenes_are_shared_among_a_products_photos_and_show_no_query_or_validation_image(tmp_path):
    query, validating = (encoded(studio(GREEN, box=(40, 30, right, 169))) for right in (150, 160))
    files = {
        "alone": [encoded(studio(RED))],
        "pair": [encoded(studio(BLUE)), encoded(picture(1))],
        "query": [query],
        "validating": [validating],
        "broken": [b"not a picture"],
    }
    labels = [label for label, own in files.items() for _ in own]
    addresses = write_files(tmp_path, [data for own in files.values() for data in own])
    table = pa.table({"address": addresses, "label": labels, "scenes": np.array(labels) != "validating"})
    examples = Examples(table, None, np.array([content_hash(query)], "S16"), 0, scenes=10)
    made = make_scenes(examples, 0, EmbedOptions(), tmp_path / "scenes")

    expected = [*files["alone"] * 10, *files["pair"] * 5]
    assert sorted(made.sources) == sorted(np.array([content_hash(data) for data in expected], "S16"))
    assert (made.cut_out, made.altered) == (2, 1)
    of_cutouts = np.array(made.addresses)[made.sources != np.array(content_hash(files["pair"][1]), "S16")]
    assert max(share_of(Image.open(address), GREEN) for address in of_cutouts) == 0


def test_a_files_own_transparency_cuts_out_even_a_white_product(tmp_path):
    photo = Image.new("RGBA", (200, 200))
    ImageDraw.Draw(photo).rectangle((50, 30, 149, 169), "white")
    ImageDraw.Draw(photo).rectangle((85, 85, 114, 114), (0, 0, 0, 0))
    photo.save(path := tmp_path / "white.png")
    cutout = cut_out(open_image(path.read_bytes()), opacity(path.read_bytes(), 10**6))
    assert cutout.size == pytest.approx((100, 140), abs=4)
    assert (cutout.getpixel((50, 70))[3], cutout.getpixel((20, 20))[3]) == (0, 255)
    table = pa.table({"address": [str(path)], "label": ["shirt"], "scenes": [True]})
    assert make_scenes(Examples(table, None, np.empty(0, "S16"), 0, 1), 0, EmbedOptions(), tmp_path).cut_out == 1


def test_a_product_that_fills_the_frame_is_not_cut_down_to_its_print():
    assert cut_out(studio(BLUE, "red")) is None
