"""Draw a catalogue that is not of groceries, for `studio.py`: shirts, mugs, shoes and bags, in families of near-twins.

    python benchmarks/drawn_goods.py DATA --backgrounds PHOTOS [--seed 0]

Each product gets one studio photo. A shopper's photo is not made from it: the product is drawn again in another pose,
creased, seen at an angle on a crop of one of PHOTOS, and photographed badly. Nothing here is shared with `finetune`.
"""

import argparse
import csv
import itertools
from pathlib import Path

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageFilter

SIDE = 400
PHOTOS_EACH = {"train": 9, "test": 8}
BODIES = {"white": "#f6f5f1", "cream": "#eadfc4", "navy": "#27365c", "red": "#b5372f", "sage": "#8fa88a"}
TRIMS = {"black": "#222222", "gold": "#d9a521", "teal": "#1f8f99"}
PRINTS = ("plain", "stripes", "dots", "checks", "star")
FAMILIES = ("shirt", "mug", "shoe", "bag")


def outline(family: str, pose: float) -> tuple[Image.Image, Image.Image]:
    """Masks of the body and the trim. `pose`, from -1 to 1, moves the sleeves, handle, toe or strap."""
    masks = Image.new("L", (SIDE, SIDE)), Image.new("L", (SIDE, SIDE))
    body, trim = map(ImageDraw.Draw, masks)
    if family == "shirt":
        body.polygon([(120, 70), (165, 52), (235, 52), (280, 70), (285, 355), (115, 355)], 255)
        for side in (-1, 1):
            cuff = [(200 + side * 165, 135 + 45 * pose), (200 + side * (135 - 15 * pose), 180 + 30 * pose)]
            body.polygon([(200 + side * 80, 70), *cuff, (200 + side * 78, 150)], 255)
            trim.line(cuff, 255, 12)
        body.ellipse((165, 22, 235, 84), 0)
        trim.arc((160, 18, 240, 90), 0, 180, 255, 10)
    elif family == "mug":
        body.rounded_rectangle((75, 90, 275, 325), 28, 255)
        trim.ellipse((75, 78 - 10 * abs(pose), 275, 112 + 16 * abs(pose)), 255)
        trim.arc((195 + 30 * abs(pose), 135, 355 - 30 * abs(pose), 280), -90, 90, 255, 22)
    elif family == "shoe":
        toe = [(290, 215 - 15 * pose), (355, 232 - 30 * pose), (372, 275 - 30 * pose)]
        body.polygon([(40, 140), (95, 165), (140, 155), (170, 120), *toe, (270, 280), (32, 280)], 255)
        trim.line([(30, 285), (270, 285), (375, 280 - 30 * pose)], 255, 24, "curve")
        for lace in range(4):
            trim.line([(185 + 24 * lace, 132 + 19 * lace), (165 + 24 * lace, 160 + 19 * lace)], 255, 7)
    else:
        body.polygon([(75, 165), (325, 165), (305 + 12 * pose, 365), (95 - 12 * pose, 365)], 255)
        turns = np.linspace(0, np.pi, 24)
        strap = [
            (200 + 65 * np.cos(t) + 55 * pose * np.sin(t), 190 - (155 - 45 * abs(pose)) * np.sin(t)) for t in turns
        ]
        trim.line(strap, 255, 13, "curve")
    return masks


def pattern(name: str, shift: float) -> Image.Image:
    y, x = np.mgrid[:SIDE, :SIDE] - np.array([235, 190 + shift])[:, None, None]
    inked = {
        "plain": np.zeros_like(x, bool),
        "stripes": y % 40 < 11,
        "dots": np.hypot(x % 44 - 22, y % 44 - 22) < 8,
        "checks": (x % 50 < 5) | (y % 50 < 5),
        "star": np.hypot(x, y) < 30 + 14 * np.cos(5 * np.arctan2(x, -y)),
    }[name]
    return Image.fromarray(inked).convert("L")


def draw(product: tuple[str, ...], pose: float) -> Image.Image:
    family, colour, trim_colour, print_name = product
    body, trim = outline(family, pose)
    picture = Image.new("RGB", (SIDE, SIDE), BODIES[colour])
    picture.paste(TRIMS[trim_colour], mask=pattern(print_name, 50 * pose if family == "mug" else 0))
    picture.paste(TRIMS[trim_colour], mask=trim)
    shape = ImageChops.lighter(body, trim)
    roundness = shape.filter(ImageFilter.GaussianBlur(14)).point(lambda value: 175 + value * 80 // 255)
    picture = ImageChops.multiply(picture, roundness.convert("RGB"))
    picture.putalpha(shape.filter(ImageFilter.GaussianBlur(0.8)))
    return picture


def put_down(thing: Image.Image, ground: Image.Image, offset: tuple[int, int], darkness: float) -> Image.Image:
    shadow = thing.getchannel("A").filter(ImageFilter.GaussianBlur(10)).point(lambda value: int(value * darkness))
    ground.paste("black", offset, shadow)
    ground.paste(thing, mask=thing)
    return ground


def studio_photo(product: tuple[str, ...], rng: np.random.Generator) -> Image.Image:
    paper = Image.new("RGB", (SIDE, SIDE), str(rng.choice(["#ffffff", "#ececec"])))
    return put_down(draw(product, 0), paper, (4, 10), 0.25)


def waves(rng: np.random.Generator, count: int) -> np.ndarray:
    """A smooth random field, with about `count` bumps across the picture."""
    coarse = Image.fromarray(rng.standard_normal((count, count)).astype(np.float32))
    return np.asarray(coarse.resize((SIDE, SIDE), Image.Resampling.BICUBIC))


def seen_askew(thing: Image.Image, softness: float, rng: np.random.Generator) -> Image.Image:
    """Crease it, and look at it from one side."""
    y, x = np.mgrid[:SIDE, :SIDE] / SIDE - 0.5
    angle, distance = rng.normal(0, 0.3), rng.uniform(0.85, 1.25)
    depth = distance / (1 + rng.uniform(-0.5, 0.5) * x + rng.uniform(-0.5, 0.5) * y)
    folds = waves(rng, 9) * softness
    across = (x * np.cos(angle) - y * np.sin(angle)) * depth * rng.uniform(1, 1.25) + 0.012 * folds
    down = (x * np.sin(angle) + y * np.cos(angle)) * depth + 0.012 * waves(rng, 7) * softness
    rows, columns = (np.clip((axis + rng.uniform(0.4, 0.6)) * SIDE, 0, SIDE - 1).astype(int) for axis in (down, across))
    pixels = np.asarray(thing)[rows, columns].astype(float)
    pixels[..., :3] *= 1 + 2.5 * np.gradient(folds, axis=1)[..., None]
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def shopper_photo(product: tuple[str, ...], backgrounds: list[Image.Image], rng: np.random.Generator) -> Image.Image:
    room = backgrounds[rng.integers(len(backgrounds))]
    size = min(room.size) * rng.uniform(0.3, 0.7)
    left, top = rng.uniform(0, room.width - size), rng.uniform(0, room.height - size)
    ground = room.resize((SIDE, SIDE), box=(left, top, left + size, top + size))
    thing = seen_askew(draw(product, rng.uniform(-1, 1)), 1 if product[0] in ("shirt", "bag") else 0.2, rng)
    photo = put_down(thing, ground, (int(rng.integers(-15, 15)), 12), 0.5)
    if rng.random() < 0.4:
        x, skin = rng.uniform(90, 310), np.array([225, 170, 140]) * rng.uniform(0.45, 1)
        ImageDraw.Draw(photo).rounded_rectangle((x - 28, rng.uniform(230, 300), x + 28, 450), 28, tuple(map(int, skin)))
    warmth = rng.uniform(-0.08, 0.12)
    light = rng.uniform(0.7, 1.05) * (1 + 0.12 * waves(rng, 3))[..., None] * [1 + warmth, 1, 1 - warmth]
    pixels = np.asarray(photo.filter(ImageFilter.GaussianBlur(rng.uniform(0.5, 2)))) * light
    return Image.fromarray((pixels + rng.normal(0, 4, pixels.shape)).clip(0, 255).astype(np.uint8))


def choose_products(rng: np.random.Generator) -> list[tuple[str, ...]]:
    """Ten a family: five designs, each with a twin that differs only in its colour, its trim or its print."""
    products: list[tuple[str, ...]] = []
    choices = [list(BODIES), list(TRIMS), list(PRINTS)]
    for family, colour in itertools.product(FAMILIES, BODIES):
        while True:
            design = [colour, str(rng.choice(choices[1])), str(rng.choice(choices[2]))]
            twin, part = design.copy(), rng.integers(3)
            twin[part] = str(rng.choice([each for each in choices[part] if each != design[part]]))
            pair = [(family, *design), (family, *twin)]
            if not set(pair) & set(products):
                break
        products += pair
    return products


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--backgrounds", type=Path, required=True, help="A folder of JPEG photos.")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    backgrounds = [Image.open(path).convert("RGB") for path in sorted(options.backgrounds.glob("*.jpg"))]
    if not backgrounds:
        parser.error(f"{options.backgrounds} holds no .jpg files")

    rng = np.random.default_rng(options.seed)
    products = choose_products(rng)
    for split, count in {"studio": 1, **PHOTOS_EACH}.items():
        (options.data / split).mkdir(parents=True, exist_ok=True)
        with (options.data / f"{split}.csv").open("w", newline="", encoding="utf-8") as file:
            table = csv.writer(file)
            table.writerow(["uri", "label", "category"])
            for product, number in itertools.product(products, range(count)):
                photo = studio_photo(product, rng) if split == "studio" else shopper_photo(product, backgrounds, rng)
                label = "-".join(product)
                photo.save(options.data / split / f"{label}-{number}.jpg", quality=92 if split == "studio" else 75)
                table.writerow([f"{split}/{label}-{number}.jpg", label, product[0]])


if __name__ == "__main__":
    main()
