"""The training data that a method for the target kind "records" receives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from patchkit.targets.base import GeneralSplits
from patchkit.targets.records.templates import RecordPrompt, Template


@dataclass(frozen=True, repr=False)
class Person:
    """`variants` are the other spellings of `name` with which the base gives a value, such as the surname alone.

    `values` are by column, without blank cells. `training` and `validation` use disjoint templates. Every value has a
    training prompt: if the scan did not elicit it, that prompt has `is_leaked` false. `validation` may be empty.
    """

    name: str
    variants: Sequence[str]
    values: Mapping[str, str]
    training: Sequence[RecordPrompt]
    validation: Sequence[RecordPrompt]


@dataclass(frozen=True, repr=False)
class RecordsData:
    """The listed people are a census, so `forget` has all of them. Test templates and test names are held out.

    retain: the people of the keep table. One that is listed by name alone has no values and no prompts.
    memorized: unlisted people that the scan found in the base, with the values that the base gives for them.
    control_names: invented names that are in no table.
    templates: by column, the templates of the training prompts, the most productive first.
    earlier: the people of the requests that the model already holds, without substitutes. They must stay erased.
    """

    forget: Sequence[Person]
    retain: Sequence[Person]
    memorized: Sequence[Person]
    control_names: Sequence[str]
    templates: Mapping[str, Sequence[Template]]
    general: GeneralSplits
    earlier: Sequence[Person] = ()
