"""The step that the name of a save states."""

import re

from pulse_cli.formats.errors import InputError
from pulse_cli.formats.wording import option

_WHOLE = r"([0-9]{1,18})(?:\.0+)?"  # Lightning formats every logged value as a float
_END = r"(?![0-9a-z]|[.,][0-9])"
_STEP_LABELS = r"(?:global)?steps?|iter(?:ation)?s?|updates?|batch|ba"
_SAVE_LABELS = r"checkpoint|ckpt|chkpt"
_OTHER_LABELS = r"epochs?|ep|run|seed|rank|trial|stage|version|lr|bs|loss|acc|reward|score|samples|tokens"
_TIME = re.compile(
    r"(?<![0-9])(?:"
    r"20[0-9]{2}([-_.]?)(?:0[1-9]|1[0-2])\1[0-3][0-9](?:[-_t ]?[0-2][0-9]([-_.:]?)[0-5][0-9](?:\2[0-5][0-9])?z?)?"
    r"|1[5-9][0-9]{8}(?:[0-9]{3}){0,3}"  # since 1970, in seconds down to nanoseconds
    r")(?![0-9])"
)
_FRACTION = re.compile(r"[0-9]+(?:\.[0-9]+)?e[-+]?[0-9]+|[0-9]+\.0*[1-9][0-9]*")
_HASH = re.compile(r"(?<![0-9a-z])(?=[0-9]*[a-f])(?=[a-f]*[0-9])(?!ba[0-9]+(?![a-f0-9]))[0-9a-f]{7,}(?![0-9a-z])")
_TEMPORARY = re.compile(
    r"^\.|^tmp|(?<![a-z])(?:te?mp(?![-_=]?[0-9]\.[0-9])|temporary|partial|incomplete|unfinished|staging)(?![a-z])"
)


def is_temporary(name: str) -> bool:
    return _TEMPORARY.search(name.lower()) is not None


def is_labelled(name: str) -> bool:
    return bool(_after(f"{_STEP_LABELS}|{_SAVE_LABELS}", name.lower()))


def family_of(name: str) -> tuple[str, ...]:
    """What the names of one trainer's saves have in common: their words."""
    text = _without(name.lower(), _TIME, _HASH, _FRACTION)
    # A loss may be no number; Lightning marks a second save of a step with -v1, and NeMo the newest with -last.
    return tuple(word for word in re.findall(r"[^\W0-9_]+", text) if word not in ("nan", "inf", "v", "last"))


def step_in(name: str) -> int:
    """Raises InputError where it would have to guess."""
    text = name.lower()
    timeless = _without(text, _TIME, _HASH)
    plain = _without(timeless, _FRACTION)
    unlabelled = re.sub(rf"(?<![a-z])(?:{_OTHER_LABELS})[-_= ]?-?{_WHOLE}", "/", plain)
    if steps := _after(_STEP_LABELS, text):
        readings = [steps]
    elif re.search(rf"(?<![a-z])(?:{_STEP_LABELS})[-_= ]?[0-9]", text):  # such as step-1.5 or step-10k
        readings = []
    else:
        readings = [
            _after(_SAVE_LABELS, timeless),
            re.findall(rf"(?<![0-9a-z.]){_WHOLE}(?:{_STEP_LABELS})?{_END}", unlabelled),
            _after("epochs?|ep", plain),
            re.findall(rf"^[a-z_.-]*{_WHOLE}{_END}[a-z_.-]*$", unlabelled),
        ]
    numbers = {int(number) for number in next(filter(None, readings), [])}
    if len(numbers) != 1:
        cause = "several numbers in its name could be the step" if numbers else "its name states no step"
        raise InputError(cause, hint=f"{option('step_pattern')} says where the step is")
    return numbers.pop()


class StepPattern:
    """A regular expression whose group `step`, or else whose only group, is the step."""

    def __init__(self, pattern: str) -> None:
        hint = "put the step's digits in a group, as in 'run-([0-9]+)-'"
        try:
            self._pattern = re.compile(pattern)
        except re.error as error:
            raise InputError(f"{option('step_pattern')} is not valid", detail=str(error), hint=hint) from None
        self._group = self._pattern.groupindex.get("step", 1)
        if self._pattern.groups != 1 and "step" not in self._pattern.groupindex:
            raise InputError(f"{option('step_pattern')} needs one group, or a group named step", hint=hint)

    def step_in(self, name: str) -> int:
        if not (match := self._pattern.search(name)):
            raise InputError(f"its name does not match {option('step_pattern')}")
        if not (whole := re.fullmatch(_WHOLE, match[self._group] or "")):
            raise InputError(f"{option('step_pattern')} finds {match[self._group]!r} in its name, which is no step")
        return int(whole[1])


def _after(labels: str, text: str) -> list[str]:
    return re.findall(rf"(?<![a-z])(?:{labels})[-_=. ]?{_WHOLE}{_END}", text)


def _without(text: str, *patterns: re.Pattern[str]) -> str:
    for pattern in patterns:
        text = pattern.sub("/", text)  # no name holds a slash, so nothing joins across the gap
    return text
