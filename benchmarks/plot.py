"""The cost of a delta against the size of the argument, as SVG with logarithmic axes."""

import math

_COLOURS = {"ours": "#0072b2", "transformers": "#009e73", "vllm": "#d55e00", "sglang": "#cc79a7", "floor": "#777777"}
_SIZES = {4: 90, 40: 290, 400: 490}


def plot(costs: dict[str, dict]) -> str:
    """`costs` has each parser's row for one format."""

    def y(microseconds: float) -> float:
        return round(290 - (math.log10(microseconds) + 1) * 50, 1)

    parts = ['<rect width="620" height="340" fill="white"/>']
    parts.append(
        '<text x="20" y="22" font-weight="bold">CPU µs a delta, by the size of a qwen3_xml string (hollow: a lower bound)</text>'
    )
    for level in (0.1, 1, 10, 100, 1000, 10000):
        parts.append(
            f'<path d="M70 {y(level)}H500" stroke="#ddd"/><text x="62" y="{y(level) + 4}" text-anchor="end">{level:,}</text>'
        )
    parts += (f'<text x="{x}" y="325" text-anchor="middle">{size} kB</text>' for size, x in _SIZES.items())
    for name, row in costs.items():
        points, colour = (
            [(x, y(row[f"{size} kB source"][0]), row[f"{size} kB source"][1]) for size, x in _SIZES.items()],
            _COLOURS[name],
        )
        parts.append(
            f'<polyline points="{" ".join(f"{x},{top}" for x, top, _ in points)}" fill="none" stroke="{colour}" stroke-width="2"/>'
        )
        parts += (
            f'<circle cx="{x}" cy="{top}" r="4" stroke="{colour}" fill="{"white" if capped else colour}"/>'
            for x, top, capped in points
        )
        parts.append(
            f'<text x="510" y="{points[-1][1] + 4}" fill="{colour}">{name.replace("ours", "toolcall-proxy")}</text>'
        )
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" width="620" height="340" font-family="sans-serif" font-size="13">\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )
