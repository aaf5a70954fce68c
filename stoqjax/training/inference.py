"""`stoqjax.inference`, under the name that the manual gave it first."""

from stoqjax.inference import __all__ as __all__


def __getattr__(name: str) -> object:
    from stoqjax import inference

    return getattr(inference, name)
