"""How a section of the config reads its keys, and which it refuses."""

from typing import Any, ClassVar, Self

import pydantic
from pydantic import BeforeValidator as Checked
from pydantic import model_serializer, model_validator

from flwr_baselines import registry
from flwr_baselines.config import values
from flwr_baselines.config.fields import Rule
from flwr_baselines.errors import KeyProblem, suggest

AS_IT_IS = pydantic.SerializeAsAny()


class Section(pydantic.BaseModel):
    """A section of the config.

    Keys that are not declared are passed as arguments to the user's own class, if the section names
    one. Otherwise they are refused.
    """

    model_config = pydantic.ConfigDict(extra="allow", frozen=True, use_attribute_docstrings=True)
    selector: ClassVar[str | None] = None
    """The key that is set when the section is given as a single word, as in `model: lenet`."""
    checked_by_config: ClassVar[bool] = False
    default_rule: ClassVar[Rule] = Rule.NONE
    """The rule for each key that does not state its own."""
    optional_keys: ClassVar[tuple[str, ...]] = ()
    """Keys that apply only to some built-in choices. A user's own class gets them unchecked, like
    any undeclared key. A saved config includes them only if they were given."""
    whole_config: ClassVar[type["Section"]]
    """The class of the whole config, used to suggest the right section for a misplaced key."""

    @property
    def further(self) -> dict[str, Any]:
        given = {key: getattr(self, key) for key in self.optional_keys if self._is_given(key)}
        return given | (self.model_extra or {})

    def _is_given(self, key: str) -> bool:
        stated = key in self.model_fields_set and self.names_own_code
        return stated or getattr(self, key) is not None

    @model_serializer(mode="wrap")
    def _without_absent_options(self, serialise: Any) -> Any:
        absent = [key for key in self.optional_keys if not self._is_given(key)]
        return {key: value for key, value in serialise(self).items() if key not in absent}

    @property
    def names_own_code(self) -> bool:
        return self.selector is not None and _is_own_code(getattr(self, self.selector))

    @pydantic.field_validator("*", mode="wrap")
    @classmethod
    def _in_any_spelling(cls, value: Any, handler: Any, info: Any) -> Any:
        field = cls.model_fields[info.field_name]
        if info.field_name in cls.optional_keys and _is_own_code(info.data.get(cls.selector)):
            return value
        if isinstance(field.default, Section) or any(type(m) is Checked for m in field.metadata):
            return handler(value)
        return cls._read(info, field.rebuild_annotation(), value)

    @classmethod
    def _read(cls, info: Any, annotation: Any, value: Any) -> Any:
        return values.read_as(annotation, value)

    @model_validator(mode="after")
    def _refuse_unknown_keys(self) -> Self:
        if not self.names_own_code and not self.checked_by_config:
            refuse_further_keys(self, "")
        return self


class OptionalSection(Section):
    """A section that is off, and left out of a saved config, until one of its keys is given."""

    @property
    def is_given(self) -> bool:
        return bool(self.model_fields_set)

    @property
    def is_on(self) -> bool:
        return self.is_given


def sections_of(whole: type[Section]) -> dict[str, type[Section]]:
    return {
        name: info.annotation
        for name, info in whole.model_fields.items()
        if isinstance(info.annotation, type) and issubclass(info.annotation, Section)
    }


def _is_own_code(name: Any) -> bool:
    return values.is_import_path(name) and not name.startswith(registry.NOT_IMPORT_PATHS)


def refuse_further_keys(section: Section, prefix: str) -> None:
    for key in section.model_extra or ():
        raise KeyProblem(prefix + key, f"unknown key; {_likely_key(key, type(section))}")


def _likely_key(key: str, section: type[Section]) -> str:
    sections = sections_of(Section.whole_config)
    homes = [f"{name}.{key}" for name, other in sections.items() if key in other.model_fields]
    if key in Section.whole_config.model_fields:
        homes.append(f"{key}, not indented")
    if homes:
        return f"did you mean {' or '.join(homes)}?"
    if ":" in key or "=" in key:
        return "write `key: value`, with a space after the colon"
    return suggest(key, section.model_fields)
