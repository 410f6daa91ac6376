"""Category ids that are shifted or in another order than the ground truth's.

They are found from the classes of the objects that the detections' boxes match.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from probdet.errors import InputError, first_few
from probdet.structures.coco_classes import plain_name
from probdet.structures.columns import Id, id_array, whole_number
from probdet.structures.ground_truth import Classes, GroundTruth

# "from-0", "from-1", pairs such as "0=3,1=2", or a mapping of the same.
ClassIds = str | Mapping[int, Id]

_FALSE_ALARMS = 1e-3  # bounds the chance of doubting a detector that guesses its classes


class Renumbering(NamedTuple):
    """What each category id of some results stands for.

    Attributes:
        target: the ground truth's id for each of the results' ids.
        setting: the argument that renumbers them so, as a message gives it.
        cause: what the ids look like, in words.
    """

    target: dict[int, Id]
    setting: str
    cause: str


def parse_class_ids(class_ids: ClassIds, classes: Classes | None) -> dict[int, Id]:
    """Return the category id that each of the results' ids stands for.

    Args:
        class_ids: "from-0" or "from-1" for positions in `classes`, or pairs of a result's id and
            the ground truth's id or class name.
        classes: the ground truth's classes, if they are known.
    """
    if class_ids in ("from-0", "from-1"):
        if classes is None:
            raise InputError(f'`class_ids="{class_ids}"` needs the list of classes; give `gt`.')
        return dict(enumerate(classes.ids, int(class_ids == "from-1")))
    if isinstance(class_ids, str):
        pairs = [pair.partition("=")[::2] for pair in class_ids.split(",")]
    else:
        pairs = [(str(written), str(meant)) for written, meant in class_ids.items()]
    known: dict[str, Id] = {}
    if classes is not None:
        known = dict(zip(map(plain_name, classes.names), classes.ids, strict=True))
        known |= {plain_name(str(key)): key for key in classes.ids}
    target = {}
    for written, meant in pairs:
        old = whole_number(written.strip())
        new = known.get(plain_name(meant)) if known else whole_number(meant.strip())
        if old is None or new is None:
            raise InputError(
                f"`class_ids` cannot take {written}={meant}. Give from-0, from-1, or pairs of a "
                "result's id and the ground truth's id or class name, such as 0=3,1=2. Names "
                "need `gt`."
            )
        target[old] = new
    return target


def renumber(ids: np.ndarray, target: Mapping[int, Id]) -> np.ndarray:
    """Return the (N,) ids with those in `target` replaced."""
    distinct, inverse = np.unique(ids, return_inverse=True)
    return id_array([target.get(key, key) for key in distinct.tolist()], "`class_ids`")[inverse]


def likelier_numbering(
    gt: GroundTruth, current: dict[int, Id], written: np.ndarray, true_label: np.ndarray
) -> Renumbering | None:
    """Return another meaning of the results' category ids, if the matches leave little doubt.

    Args:
        gt: the annotations.
        current: the category id that each id in the results is now taken for.
        written, true_label: (P,) for each match, the detection's id as it was written, and the
            object's index in `gt.classes`.
    """
    votes = _votes(gt, written, true_label)
    known = set(gt.classes.ids)
    is_valid = set(current.values()) <= known
    if is_valid and _agreeing(votes, current) == votes.total():
        return None

    candidates = [
        candidate
        for candidate in _regular_numberings(gt, sorted(current), votes)
        if all(candidate.target.get(key) in known for key in current)
    ]
    regular = max(candidates, key=lambda one: _agreeing(votes, one.target), default=None)
    free = _by_majority(gt.classes, current, votes)
    if regular and _agreeing(votes, regular.target) >= 0.9 * _agreeing(votes, free.target):
        if not is_valid or _counts_past_parent(gt, current, regular.target, votes):
            return regular
        if _is_convincing(votes, current, regular.target, math.log(len(candidates))):
            return regular
    matched_classes = len(np.unique(true_label))
    orders = math.perm(matched_classes, min(matched_classes, len(set(written.tolist()))))
    if _is_convincing(votes, current, free.target, math.log(orders)):
        return free
    return None if is_valid else regular


def seem_reordered(
    gt: GroundTruth, current: dict[int, Id], written: np.ndarray, true_label: np.ndarray
) -> bool:
    """Tell whether some ids mostly match another class; see `likelier_numbering`."""
    votes = _votes(gt, written, true_label)
    target = _by_majority(gt.classes, current, votes).target
    return sum(votes[key, meant] for key, meant in target.items() if meant != current[key]) >= 5


def _votes(gt: GroundTruth, written: np.ndarray, true_label: np.ndarray) -> Counter:
    """Count the matches of each pair of a written id and an annotated one."""
    return Counter(zip(written.tolist(), gt.classes.id_column[true_label].tolist(), strict=True))


def _agreeing(votes: Counter, target: Mapping[int, Id]) -> int:
    return sum(count for (written, true), count in votes.items() if target.get(written) == true)


def _regular_numberings(gt: GroundTruth, ids: list[int], votes: Counter) -> Iterator[Renumbering]:
    """Yield the numberings that tools are known to use, the simplest first."""
    classes = gt.classes
    if classes.id_column.dtype != object:
        shifts: Counter[int] = Counter()
        for (written, true), count in votes.items():
            shifts[true - written] += count
        for shift in dict.fromkeys([0, 1, -1, *(shift for shift, _ in shifts.most_common(1))]):
            cause = f"shifted by {'one' if abs(shift) == 1 else abs(shift)}"
            yield Renumbering({key: key + shift for key in ids}, f"`class_shift={shift}`", cause)
    for first in (0, 1):
        cause = f"like positions in the list of classes, counted from {first}"
        yield Renumbering(dict(enumerate(classes.ids, first)), f'`class_ids="from-{first}"`', cause)
    annotated = np.unique(gt.label).tolist()
    for labels in (range(len(classes)), annotated):
        by_name = sorted(labels, key=lambda label: classes.names[label])
        for order, words in ((labels, "the annotated classes"), (by_name, "alphabetical order")):
            for first in (0, 1):
                target = dict(enumerate((classes.ids[label] for label in order), first))
                yield Renumbering(target, _as_setting(target), f"like positions in {words}")


def _by_majority(classes: Classes, current: dict[int, Id], votes: Counter) -> Renumbering:
    """Give each id the class that most of its matches have, and no class to two ids."""
    matches: Counter[int] = Counter()
    for (written, _), count in votes.items():
        matches[written] += count
    target: dict[int, Id] = {}
    spare = set(classes.ids)
    for (written, true), count in votes.most_common():
        is_clear = 2 * count > matches[written] and (count > 1 or true == current[written])
        if is_clear and true in spare:
            target[written] = true
            spare.remove(true)
    if sum(meant != current[key] for key, meant in target.items()) > len(target) / 2:
        # Most ids have moved, so even weak evidence beats leaving the others as they are.
        for (written, true), _ in votes.most_common():
            if written not in target and true in spare:
                target[written] = true
                spare.remove(true)
    unsettled = [key for key in current if key not in target]
    if len(unsettled) == len(spare) == 1:
        target[unsettled.pop()] = spare.pop()
    target |= {key: current[key] for key in unsettled if current[key] in spare}
    cause = "to be in another order"
    if unsettled:
        cause += f" (too few matches tell what {first_few(unsettled)} stand for, so check those)"
    return Renumbering(target, _as_setting(target), cause)


def _as_setting(target: Mapping[int, Id]) -> str:
    pairs = ",".join(f"{written}={target[written]}" for written in sorted(target))
    return f'`class_ids="{pairs}"`'


def _counts_past_parent(
    gt: GroundTruth, current: dict[int, Id], target: dict[int, Id], votes: Counter
) -> bool:
    """Tell whether detections land on a first class that, alone of all, has no objects.

    Roboflow lists such a parent. With one real class, no statistic could show the shift.
    """
    only_first_unused = np.array_equal(np.unique(gt.label), np.arange(1, len(gt.classes)))
    return (
        only_first_unused
        and gt.classes.ids[0] in current.values()
        and gt.classes.ids[-1] not in current.values()
        and _agreeing(votes, target) >= 0.9 * votes.total()
        and (len(gt.classes) == 2 or votes.total() >= 5)
    )


def _is_convincing(
    votes: Counter, current: dict[int, Id], target: dict[int, Id], log_choices: float
) -> bool:
    """Tell whether `target` mends the ids that it changes, by more than the best guess would."""
    changed = Counter(
        {
            pair: n
            for pair, n in votes.items()
            if target.get(pair[0]) not in (None, current[pair[0]])
        }
    )
    mended, spoiled = _agreeing(changed, target), _agreeing(changed, current)
    if len({written for written, _ in changed}) < 2 or mended < max(6, 0.5 * changed.total()):
        return False
    if spoiled > 0.25 * mended or (spoiled > 0.1 * mended and mended < 30):
        return False
    predicted: Counter[Id | None] = Counter()
    annotated: Counter[Id] = Counter()
    for (written, true), count in votes.items():
        predicted[target.get(written)] += count
        annotated[true] += count
    total = votes.total()
    chance = sum(predicted[key] * count for key, count in annotated.items()) / total**2
    share = _agreeing(votes, target) / total
    if share <= chance:
        return False
    # Chernoff's bound on agreeing so often by chance, with a union bound over the choices.
    divergence = share * math.log(share / chance)
    if share < 1:
        divergence += (1 - share) * math.log((1 - share) / (1 - chance))
    return total * divergence > log_choices - math.log(_FALSE_ALARMS)
