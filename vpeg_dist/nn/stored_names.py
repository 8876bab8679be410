"""Translation between a module's attribute names and the weight keys in stored files.

Weight keys are part of the checkpoint and model formats. A module class whose attribute differs
from its stored name declares `stored_names: ClassVar[dict[str, str]]`, from attribute to stored
name. Declarations are merged along the method resolution order.
"""

from collections.abc import Mapping

from torch import Tensor, nn


def _get_stored_name(module: nn.Module, attribute: str) -> str:
    declarations = (vars(base).get("stored_names", {}) for base in type(module).__mro__)
    return next((names[attribute] for names in declarations if attribute in names), attribute)


def to_stored_key(module: nn.Module, key: str) -> str:
    """Return the stored form of `key`, a dotted key of `module.state_dict()`."""
    attribute, _, remainder = key.partition(".")
    stored_name = _get_stored_name(module, attribute)
    if not remainder:
        return stored_name
    return f"{stored_name}.{to_stored_key(module.get_submodule(attribute), remainder)}"


def export_stored_state(module: nn.Module) -> dict[str, Tensor]:
    """Return `module.state_dict()` under stored keys."""
    return {to_stored_key(module, key): value for key, value in module.state_dict().items()}


def load_stored_state(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Load `state`, whose keys are stored keys, into `module`. Any mismatch raises."""
    attribute_keys = {to_stored_key(module, key): key for key in module.state_dict()}
    module.load_state_dict({attribute_keys.get(key, key): value for key, value in state.items()})
