"""Goals, and the English that names them. All wordings are model-written."""

from dataclasses import dataclass
from itertools import product

COLORS = ("red", "green", "blue", "yellow")
BINS = ("left", "right")


@dataclass(frozen=True)
class Goal:
    color: str
    bin: str

    def phrase(self, template: str) -> str:
        return template.format(color=self.color, bin=self.bin)


GOALS = tuple(Goal(color, side) for color, side in product(COLORS, BINS))

WORDINGS = {
    "scene": (
        "Put the {color} cube in the {bin} bin.",
        "Pick up the {color} cube and drop it in the {bin} bin.",
        "Move the {color} block to the bin on the {bin}.",
        "Sort the {color} cube into the {bin} bin.",
    ),
    # For evaluation only: each has a verb, a noun or a structure that training never sees.
    "unseen": (
        "Retrieve the {color} cube and stash it in the {bin} bin.",
        "Chuck the {color} die into the {bin} hamper.",
        "In the {bin} bin is where I'd like the {color} block.",
        "Could you kindly relocate the {color} toy to the {bin} compartment?",
        "Pluck the {color} part from the moving track and release it on the {bin}.",
        "Make sure that the {color} package lands in the {bin}-side carton.",
        "There's a {color} cube coming. Unload it at the {bin} bin.",
        "Load the {bin} bin with whichever block looks {color}.",
        "{color} widget -> {bin} slot",
        "Hey, scoop up that {color} parcel and pop it in the pail to the {bin}, will you?",
    ),
}

_SENTENCES = (
    "Put {cube} in {place}.",
    "place {cube} into {place}",
    "Please move {cube} to {place}.",
    "Pick up {cube} and drop it in {place}.",
    "grab {cube} from the belt and put it in {place}",
    "Take {cube} off the conveyor, then set it down in {place}.",
    "Can you bring {cube} to {place}?",
    "Sort {cube} into {place}",
    "{cube} goes in {place}.",
    "{cube} belongs in {place}",
    "I want {cube} in {place}, thanks.",
    "Into {place}, put {cube}.",
    "{place} needs {cube}",
    "Robot, transfer {cube} to {place} now!",
    "Find {cube}. Lift it and carry it to {place}.",
    "Your task is to catch {cube} and throw it into {place}.",
    "{cube} to {place}",
    "Let's have {cube} sent to {place}.",
)
_CUBES = (
    "the {color} cube",
    "the {color} block",
    "the {color} one",
    "{color}",
    "a {color} object",
    "the small {color} piece",
    "the cube that is {color}",
    "the {color}-coloured box",
)
_PLACES = (
    "the {bin} bin",
    "the bin on the {bin}",
    "the {bin} box",
    "the container to your {bin}",
    "the {bin} tray",
    "the {bin} side",
    "{bin} bucket",
    "the {bin}most bin",
)


def paraphrases(goal: Goal) -> list[str]:
    """The wordings of a goal that training draws from."""
    return [
        goal.phrase(sentence.format(cube=cube, place=place))
        for sentence, cube, place in product(_SENTENCES, _CUBES, _PLACES)
    ]
