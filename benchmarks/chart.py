"""One chart of every speed ratio on the benchmarks page, each beside its target."""

import re
from html import escape

_ROW = re.compile(r"^\| (.+?) \| (?:at least|above) ([\d.]+)x \| ([\d.]+)x \| (.+?) \|$", re.MULTILINE)
_LABELS, _UNIT, _LINE, _LONGEST = 560, 90, 20, 4  # pixels for the text, for a ratio of 1 and for a row; then a ratio
_COLOURS = {"met": "#2b7bba", "**missed**": "#d1603d"}


def chart(page: str) -> str:
    """As SVG, from the page's tables of targets."""
    rows = _ROW.findall(page)
    width, height = _LABELS + _UNIT * _LONGEST + 60, _LINE * (len(rows) + 2)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" style="font: 12px sans-serif">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        f'<text x="{_LABELS}" y="14">Measured ratio. A black mark is the target; the grey line is 1.</text>',
    ]
    for place, (measure, target, measured, result) in enumerate(rows, 1):
        y, length = _LINE * place + 4, round(_UNIT * min(float(measured), _LONGEST))
        parts += [
            f'<text x="{_LABELS - 8}" y="{y + 11}" text-anchor="end">{escape(measure)}</text>',
            f'<rect x="{_LABELS}" y="{y}" width="{length}" height="14" fill="{_COLOURS[result]}"/>',
            f'<rect x="{_LABELS + round(_UNIT * float(target)) - 1}" y="{y - 2}" width="2" height="18"/>',
            f'<text x="{_LABELS + max(length, round(_UNIT * float(target))) + 6}" y="{y + 11}">{measured}x</text>',
        ]
    parts.append(f'<rect x="{_LABELS + _UNIT}" y="{_LINE}" width="1" height="{_LINE * len(rows) + 4}" fill="#999"/>')
    return "\n".join([*parts, "</svg>\n"])
