import inspect
from typing import get_args, get_type_hints

import bregma


def iterate_classes(annotation):
    """Yield the classes in a possibly nested type annotation."""
    if inspect.isclass(annotation):
        yield annotation
    for argument in get_args(annotation):
        yield from iterate_classes(argument)


def test_public_functions_use_only_exported_classes():
    exports = [getattr(bregma, name) for name in bregma.__all__]
    used_classes = {
        used_class
        for function in filter(inspect.isfunction, exports)
        for annotation in get_type_hints(function).values()
        for used_class in iterate_classes(annotation)
        if used_class.__module__.startswith("bregma.")
    }
    assert bregma.Registration in used_classes
    assert [used_class for used_class in used_classes if used_class not in exports] == []
