"""The loss curve, as a picture and as one line of text."""

import numpy as np

CURVE_FILE = "loss.svg"
_BARS = "▁▂▃▄▅▆▇█"


def sparkline(curve: list[float], width: int = 24) -> str:
    """Such as `2.31 █▆▄▃▂▁▁ 0.412`. Each bar, and each of the two numbers, is the mean of a stretch of steps."""
    means = _means(curve, width)
    levels = (means - means.min()) / (np.ptp(means) or 1) * (len(_BARS) - 1)
    return f"{means[0]:.3g} {''.join(_BARS[round(level)] for level in levels)} {means[-1]:.3g}"


def svg(curve: list[float], loss: str) -> str:
    means = _means(curve, 280)
    top = means.max() or 1
    places = zip(np.linspace(60, 620, len(means)), 280 - 240 * means / top, strict=True)
    points = " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
    return f"""<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 320" font-family="sans-serif" font-size="13">
<rect width="640" height="320" fill="white"/>
<text x="60" y="24" font-weight="bold">Training loss ({loss})</text>
<path d="M60 40V280H620" fill="none" stroke="#888"/>
<text x="54" y="45" text-anchor="end">{top:.3g}</text><text x="54" y="284" text-anchor="end">0</text>
<text x="60" y="300">step 1</text><text x="620" y="300" text-anchor="end">step {len(curve):,}</text>
<polyline points="{points}" fill="none" stroke="#1f6feb" stroke-width="1.5"/>
</svg>
"""


def _means(curve: list[float], count: int) -> np.ndarray:
    return np.array([stretch.mean() for stretch in np.array_split(np.array(curve), min(count, len(curve)))])
