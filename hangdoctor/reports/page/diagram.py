"""Places the picture of who waits for whom: a column for each depth, with the head of the queue on the left."""

from collections import Counter
from typing import NamedTuple

from hangdoctor.model.overview import Arrow, Party, Relation, WaitPicture

_WIDTH, _MARGIN, _BOX_HEIGHT, _WIDEST_BOX = 1040, 3, 104, 476
_ACROSS, _BETWEEN = 82, 18
_SPREAD = 22  # between the two arrows of a pair that wait for each other
_DETOUR, _GUTTER = 44, 18


class Box(NamedTuple):
    party: Party
    x: int
    y: int
    width: int
    height: int = _BOX_HEIGHT


class Line(NamedTuple):
    path: str
    relation: Relation
    title: str
    label_at: tuple[float, float] | None


class Diagram(NamedTuple):
    width: int
    height: int
    boxes: list[Box]
    lines: list[Line]


def _boxes(parties: list[Party], spare: int) -> list[Box]:
    columns = Counter(party.depth for party in parties)
    width = min(_WIDEST_BOX, (_WIDTH - 2 * _MARGIN - spare - _ACROSS * (len(columns) - 1)) // len(columns))
    boxes, placed = [], Counter[int]()
    for party in parties:
        row = placed[party.depth] + (max(columns.values()) - columns[party.depth]) / 2
        x = _MARGIN + sorted(columns).index(party.depth) * (width + _ACROSS)
        boxes.append(Box(party, x, _MARGIN + int(row * (_BOX_HEIGHT + _BETWEEN)), width))
        placed[party.depth] += 1
    return boxes


def _line(arrow: Arrow, boxes: list[Box], picture: WaitPicture, floor: int) -> Line:
    source, target = boxes[arrow.source], boxes[arrow.target]
    title = f"{source.party.who}: {arrow.relation} {target.party.who}"
    is_mutual = any((other.source, other.target) == (arrow.target, arrow.source) for other in picture.arrows)
    shift = _SPREAD * is_mutual * (1 if source.x < target.x else -1)
    y1, y2 = source.y + source.height // 2 + shift, target.y + target.height // 2 + shift
    if source.x == target.x:  # out to the right and back
        x, far = source.x + source.width, source.x + source.width + _DETOUR
        y1, y2 = source.y + source.height - 14, target.y + target.height - (44 if source is target else 30)
        return Line(f"M{x} {y1}C{far} {y1} {far} {y2} {x + 2} {y2}", arrow.relation, title, None)
    x1, x2 = (source.x, target.x + target.width + 2) if source.x > target.x else (source.x + source.width, target.x - 2)
    if abs(x1 - x2) > _ACROSS:  # down the gutters and under the columns between, so as to cross no box
        step, y1, y2 = _GUTTER if x1 < x2 else -_GUTTER, source.y + source.height - 14, target.y + target.height - 14
        return Line(f"M{x1} {y1}h{step}V{floor}H{x2 - step}V{y2}H{x2}", arrow.relation, title, None)
    middle = (x1 + x2) / 2
    label_at = (middle, y1 - 8) if y1 == y2 and len(picture.arrows) <= 3 else None
    return Line(f"M{x1} {y1}C{middle} {y1} {middle} {y2} {x2} {y2}", arrow.relation, title, label_at)


def lay_out(picture: WaitPicture) -> Diagram | None:
    parties = picture.parties
    if not picture.arrows and not any(party.part == "waiting" for party in parties):
        return None
    reaches = [abs(parties[arrow.source].depth - parties[arrow.target].depth) for arrow in picture.arrows]
    boxes = _boxes(parties, _DETOUR * (0 in reaches))
    floor = max(box.y + box.height for box in boxes) + (_BETWEEN if max(reaches, default=0) > 1 else 0)
    return Diagram(_WIDTH, floor + _MARGIN, boxes, [_line(arrow, boxes, picture, floor) for arrow in picture.arrows])
