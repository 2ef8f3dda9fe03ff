"""Lightning comes as `lightning` and as `pytorch_lightning`, whose classes do not mix.

`groupcomm.pytorch_lightning` is this package again, on the other one. A trainer becomes that of the
package which its script uses.
"""

import importlib
import sys
from typing import Any

_OURS = {"lightning": "groupcomm.lightning", "pytorch_lightning": "groupcomm.pytorch_lightning"}


def _package_of(value: Any) -> str | None:
    roots = (kind.__module__.partition(".")[0] for kind in type(value).__mro__)
    return next((root for root in roots if root in _OURS), None)


def _trainer_for(kind: type, package: str | None) -> Any:
    """A subclass stays what it is."""
    if package and kind.__module__ == f"{__package__}.trainer":
        return importlib.import_module(_OURS[package]).Trainer
    return kind


def choose_class(kind: type, keywords: dict[str, Any]) -> Any:
    """Return the class that suits these arguments or, if they do not tell, the script's modules."""
    values = [v for each in keywords.values() for v in (each if type(each) is list else [each])]
    used = [package for package in _OURS if _has_modules(package)]
    guess = used[0] if len(used) == 1 else None
    return _trainer_for(kind, next(filter(None, map(_package_of, values)), guess))


def _has_modules(package: str) -> bool:
    base = getattr(sys.modules.get(package), "LightningModule", None)
    return bool(base and base.__subclasses__())


def find_twin(kind: type, model: Any) -> Any:
    """Return the other package's class if the model is of that package, and else None."""
    chosen = _trainer_for(kind, _package_of(model))
    return None if chosen is kind else chosen
