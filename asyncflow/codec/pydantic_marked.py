"""How a pydantic model is read from plain data, and how an instance is stored and restored as it stands."""

import contextlib
import copy
import inspect
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from itertools import repeat
from typing import Any

from asyncflow.codec.budget import MAX_DEPTH, Budget
from asyncflow.codec.containers import escaped
from asyncflow.codec.pydantic_models import Model
from asyncflow.codec.records import VERBATIM
from asyncflow.codec.shape import Misfit, Shapes
from asyncflow.codec.strays import Stray
from asyncflow.codec.wire import OBJECT, TYPE, VALUE, may_have_tags, plain, tag_of

UNSET_NOTE, _MISSING, _STRAY = "$unset", "$missing", "$stray"
_STATE = "__dict__", "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__"
_set = object.__setattr__


def _paths(info: Any) -> Iterator[list[Any]]:
    """Where pydantic looks for a field that has aliases, in its order."""
    alias = info.validation_alias or info.alias
    for choice in getattr(alias, "choices", [alias] if alias else []):
        yield getattr(choice, "path", [choice])


class SentModel(Model):
    """pydantic reads the data. Only what is written in our stored form, such as Base64, is loaded for it."""

    def link(self, shapes: Shapes) -> None:
        super().link(shapes)
        by_alias = self.cls.model_config.get("validate_by_alias", True)
        paths = {name: list(_paths(info)) if by_alias else [] for name, info in self.cls.model_fields.items()}
        self.keys = {name: [path[0] for path in own if len(path) == 1] for name, own in paths.items()}
        self.aliases = {key: name for name, keys in self.keys.items() for key in keys}
        self.heads = {path[0] for own in paths.values() for path in own if len(path) > 1}
        taken = any(self.aliases.get(name, name) != name for name in paths)
        self.options = {"by_name": not taken} if self.by_name and by_alias else {}

    def claims(self, data: Any) -> bool:
        return not self.heads.isdisjoint(data) or super().claims(data)

    def load(self, data: Any, owned: bool = False) -> Any:
        if self.was_instance(data):
            return self.judged.load(data, owned)
        is_root = self.cls.__pydantic_root_model__
        if is_root and not (type(data) is dict and data.keys() == {"root"}):
            data = {"root": data}
        entries, values, private = self.entries(data), {}, {}
        try:
            for key, item in entries.items():
                name = self.aliases.get(key, key)
                if name not in self.fields:
                    values[key] = plain(item)
                elif name in self.private:
                    private[name] = self.fields[name].shape.load(item)
                else:  # a field's own name will do where it has no alias in the data
                    keys = self.keys[name]
                    values[keys[0] if keys and entries.keys().isdisjoint(keys) else key] = self._load(name, item)
        except Misfit as misfit:
            raise misfit.under(f".{key}") from misfit.__cause__
        try:
            model = self.cls.model_validate(values["root"] if is_root else values, **self.options)
        except Exception as error:
            raise self.refusal(error) from error
        return self.with_private(model, private)

    def _load(self, name: str, item: Any) -> Any:
        try:
            return self.fields[name].shape.load(item)
        except Misfit:
            if may_have_tags(item):  # an instance of one class must not become another
                raise
            return item


class _Unstorable(Misfit):
    """It would fail as a stray too, so the models round it need not try."""


class JudgedModel(Model):
    """No validator sees it. Notes beside its fields say which were not set, are absent or do not fit."""

    def link(self, shapes: Shapes) -> None:
        super().link(shapes)
        self.shapes = shapes
        self.declared = dict(self.cls.model_fields)
        self.public = [(name, dump) for name, dump in self.dumpers if name in self.declared]
        self.nullable = {name for name, field in self.fields.items() if type(None) in field.shape.as_is}
        self.is_root = self.cls.__pydantic_root_model__
        self.only_declared = self.extra is None and not self.private
        self.rehearses = self.sets_up = bool(self.cls.__pydantic_post_init__)
        self.make = self.revive if self.sets_up else self.restore
        self.is_simple = self.only_declared and not self.sets_up
        self.unset = lru_cache(lambda given: [name for name in self.declared if name not in given])
        self._strays: dict[str, Stray] = {}

    def _stray(self, name: str) -> Stray:
        name = name if name in self.fields else ""
        if name not in self._strays:
            self._strays[name] = Stray(self.shapes, self.fields[name].shape if name else self, self)
        return self._strays[name]

    def dump(self, value: Any, budget: Budget, depth: int) -> Any:
        if type(value) not in self.classes:
            raise self.wrong_value(value)
        room = budget.room = budget.room - self.size  # `spend`, without the call
        if room < 0 or depth >= MAX_DEPTH:
            budget.spend(0, depth)
        depth += 1
        items, dumpers = (value.__dict__, self.public) if self.only_declared else self._with_undeclared(value)
        notes: dict[str, list[str]] | None = None
        data = {}
        for name, dump in dumpers:
            try:
                item = items[name]
                data[name] = None if item is None and name in self.nullable else dump(item, budget, depth)
            except KeyError:
                if name in items:
                    raise
                (notes := notes or {}).setdefault(_MISSING, []).append(name)
            except Misfit as misfit:
                data[name] = self._dump_stray(name, item, misfit, budget, depth)
                (notes := notes or {}).setdefault(_STRAY, []).append(name)
        if not self.size:
            self.spend_on_optional(data, budget)
        if budget.bare:
            return escaped(self.without_lacking(data, budget))
        given = value.__pydantic_fields_set__
        if self.is_simple and notes is None:
            if len(given) == len(data):
                return data
            return {TYPE: OBJECT, VALUE: data, UNSET_NOTE: self.unset(frozenset(given))}
        if unset := [name for name in data if name not in given and name not in self.private]:
            notes = {UNSET_NOTE: unset, **(notes or {})}
        data = {TYPE: OBJECT, VALUE: escaped(data), **notes} if notes else escaped(data)
        return self.rehearsed(value, data, budget) if self.rehearses and not budget.rehearsing else data

    def _with_undeclared(self, value: Any) -> tuple[dict[str, Any], list[tuple[str, Any]]]:
        private, extras = value.__pydantic_private__ or {}, self.extras_of(value)
        dumpers = self.public + [(name, dump) for name, dump in self.dumpers if name in private]
        if self.extra is not None:
            dumpers += [(name, self.extra.dump) for name in extras if name not in self.fields]
        return extras | private | value.__dict__, dumpers

    def _dump_stray(self, name: str, item: Any, misfit: Misfit, budget: Budget, depth: int) -> Any:
        if not isinstance(misfit, _Unstorable):
            with contextlib.suppress(Misfit):
                return self._stray(name).dump(item, budget, depth)
        raise _Unstorable(misfit.problem).under(f".{name}{misfit.path}") from misfit.__cause__

    def load_tagged(self, data: Any, owned: bool) -> Any:
        if self.is_simple and type(data) is dict and len(data) == 3 and data[TYPE] == OBJECT and UNSET_NOTE in data:
            model = self.restore(self.load_fields(data[VALUE], owned))  # the usual case, in fewer calls
            model.__pydantic_fields_set__.difference_update(data[UNSET_NOTE])
            return model
        values = self.values_of(data, owned)
        notes = data if tag_of(data) else {}
        try:
            if not self.sets_up:
                model = self.restore(values)
            elif VERBATIM in notes:  # its post-init changes the fields, and so it is given copies
                model = self.cls.__new__(self.cls)
                with contextlib.suppress(Exception):
                    self.set_up(model, copy.deepcopy(values))
                self.fill(model, values)
            else:
                model = self.revive(values)
        except Exception as error:
            raise self.refusal(error) from error
        if UNSET_NOTE in notes:
            model.__pydantic_fields_set__.difference_update(notes[UNSET_NOTE])
        for name in notes.get(_MISSING, ()):
            model.__dict__.pop(name, None)
        return model

    def values_of(self, data: Any, owned: bool = False) -> dict[str, Any]:
        entries = self.entries(data)
        if TYPE not in data or (_STRAY not in data and _MISSING not in data):
            return self.load_fields(entries, owned)
        strays, values = data.get(_STRAY, ()), {}
        try:
            for name, item in entries.items():
                shape = self.fields[name].shape if name in self.fields else self.extra_shape()
                values[name] = (self._stray(name) if name in strays else shape).load(item, owned)
        except Misfit as misfit:
            raise misfit.under(f".{name}") from misfit.__cause__
        self.require(dict.fromkeys(data.get(_MISSING, ())) | values)
        return values

    def restore(self, values: dict[str, Any]) -> Any:
        model = self.cls.__new__(self.cls)
        if self.private or self.is_root or values.keys() != self.declared.keys():
            self._begin(model, values)
        else:
            _set(model, "__dict__", values)
            _set(model, "__pydantic_fields_set__", set(values))
            _set(model, "__pydantic_extra__", None if self.extra is None else {})
            _set(model, "__pydantic_private__", None)
        return model

    def restore_all(self, rows: list[dict[str, Any]]) -> list[Any]:
        """`restore` for many simple models that have all their fields."""
        models = list(map(self.cls.__new__, repeat(self.cls, len(rows))))
        given = map(set.copy, repeat(set(self.declared)))
        for name, column in zip(_STATE, (rows, given, repeat(None), repeat(None)), strict=True):
            deque(map(_set, models, repeat(name), column), 0)
        return models

    def _begin(self, model: Any, values: dict[str, Any]) -> None:
        if not self.is_root:
            _set(model, "__pydantic_private__", None)
        self.fill(model, values)

    def fill(self, instance: Any, values: dict[str, Any]) -> None:
        own = instance.__dict__
        for name, info in self.declared.items():
            if name in values:
                own[name] = values[name]
            elif name not in own and not info.is_required():
                own[name] = info.get_default(call_default_factory=True, **dict.fromkeys(self._default_options, own))
        _set(instance, "__pydantic_fields_set__", values.keys() - self.private)
        if not self.is_root:
            extras = {name: item for name, item in values.items() if name not in self.fields}
            _set(instance, "__pydantic_extra__", None if self.extra is None else extras)
        if instance.__pydantic_private__ is not None:
            self.with_private(instance, {name: values[name] for name in self.private if name in values})

    @cached_property
    def _default_options(self) -> set[str]:
        info = next(iter(self.declared.values()))
        return inspect.signature(info.get_default).parameters.keys() & {"validated_data"}  # from pydantic 2.10

    def set_up(self, instance: Any, values: dict[str, Any]) -> None:
        self._begin(instance, values)
        instance.model_post_init(None)
        if not all(name in values for name in self.private):
            self._make_private(instance, values)
        self.with_private(instance, {name: values[name] for name in self.private if name in values})

    def _make_private(self, model: Any, values: dict[str, Any]) -> None:
        """A private attribute that is not stored may be the work of `__init__` or of a model's validator."""
        if self.cls.__pydantic_custom_init__:
            model.__init__(**self.by_alias({name: item for name, item in values.items() if name not in self.private}))
            return
        for validator in self.cls.__pydantic_decorators__.model_validators.values():
            if validator.info.mode == "after":
                validator.func(model, *[None][: len(inspect.signature(validator.func).parameters) - 1])

    def derived(self) -> Iterable[str]:
        return [name for name in self.private if name not in self.fields]

    def require_only_fields(self, value: Any) -> None:
        """Its post-init is run in any case."""
