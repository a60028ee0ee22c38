"""The run-time checker of shape annotations, which jaxtyping's import hook applies in the tests."""

from beartype import BeartypeConf, beartype

# As in mypy, an int is accepted where a float is annotated.
_decorate = beartype(conf=BeartypeConf(is_pep484_tower=True))


def check_types(function):
    """Check the annotations that hold arrays. mypy checks the others, and bad input needs none."""
    annotations = function.__annotations__.items()
    function.__annotations__ = {
        name: hint for name, hint in annotations if "jaxtyping" in repr(hint)
    }
    return _decorate(function)
