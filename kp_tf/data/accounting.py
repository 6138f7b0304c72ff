"""Describes the labels that a run does not use, and why."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from kp_tf.formats.records import FaceRecord, SkippedLabel

SkippedLabels = Mapping[str, Sequence[SkippedLabel]]
# A log line names this many reasons.
MAX_REASONS = 3


def list_skipped(faces: Iterable[FaceRecord], reason: str) -> list[SkippedLabel]:
    """Returns one entry for each image of `faces`."""
    counts = Counter(face.image.name for face in faces)
    return [SkippedLabel(name, reason, count) for name, count in counts.items()]


def list_removed(
    before: Iterable[FaceRecord], after: Iterable[FaceRecord], reason: str
) -> list[SkippedLabel]:
    """Returns one entry for each image that has fewer faces `after` a step than `before` it."""
    counts = Counter(face.image.name for face in before) - Counter(f.image.name for f in after)
    return [SkippedLabel(name, reason, count) for name, count in counts.items()]


def summarize_skipped(skipped: SkippedLabels) -> str | None:
    """Returns one line about all sources, or None if nothing was skipped."""
    groups = _group_by_reason(label for labels in skipped.values() for label in labels)
    parts = [
        f"{_format_count(labels)} ({reason}), such as {labels[0].location}"
        for reason, labels in groups[:MAX_REASONS]
    ]
    if others := [label for _, labels in groups[MAX_REASONS:] for label in labels]:
        parts.append(f"{_format_count(others)} for other reasons")
    return f"Skipped {'; '.join(parts)}. kp-tf inspect lists them." if parts else None


def describe_skipped(skipped: Iterable[SkippedLabel]) -> Iterator[str]:
    """Yields a line for each reason, followed by an indented line for each of its locations."""
    for reason, labels in _group_by_reason(skipped):
        yield f"Skipped {_format_count(labels)} ({reason}):"
        for label in labels:
            yield f"  {label.location}" + f": {label.face_count} faces" * (label.face_count > 1)


def _group_by_reason(skipped: Iterable[SkippedLabel]) -> list[tuple[str, list[SkippedLabel]]]:
    groups = defaultdict(list)
    for label in skipped:
        groups[label.reason].append(label)
    return sorted(groups.items(), key=lambda group: -len(group[1]))


def _format_count(labels: Sequence[SkippedLabel]) -> str:
    counts = {
        "face": sum(label.face_count for label in labels),
        "file": sum(not label.face_count for label in labels),
    }
    return " and ".join(f"{n} {noun}{'s' * (n > 1)}" for noun, n in counts.items() if n)
