"""Several optimizers' state dicts as one, in the form that torch's tools expect."""

from itertools import islice
from typing import Any

from dense_emb.optim._options import Group

StateDict = dict[str, Any]

_OTHERS = "members"  # by member, whatever it saves that is no parameter's state and no group


def join(parts: list[StateDict]) -> StateDict:
    joined: StateDict = {"state": {}, "param_groups": []}
    for member, part in enumerate(parts):
        others = dict(part)
        state, first = dict(others.pop("state")), len(_keys(joined["param_groups"]))
        numbered = _take(others.pop("param_groups"), state, first)
        if not numbered["state"]:  # such as SGD's: `set_state_dict` wants an entry for each
            numbered["state"] = {key: {} for key in _keys(numbered["param_groups"])}
        joined["state"] |= numbered["state"]
        joined["param_groups"] += numbered["param_groups"]
        if state or others:
            joined.setdefault(_OTHERS, {})[str(member)] = {**others, "state": state}
    return joined


def split(joined: StateDict, groups: list[list[Group]]) -> list[StateDict]:
    """`groups` are each member's."""
    sizes = [len(group["params"]) for group in joined["param_groups"]]
    our_sizes = [len(group["params"]) for own in groups for group in own]
    if sizes != our_sizes:
        raise ValueError(
            f"the state dict has groups of {sizes} parameters, but the optimizer has {our_sizes}"
        )
    state, saved_groups, parts = dict(joined["state"]), iter(joined["param_groups"]), []
    for member, own in enumerate(groups):
        others = joined.get(_OTHERS, {}).get(str(member), {"state": {}})
        part = _take(list(islice(saved_groups, len(own))), state, 0)
        parts.append({**others, **part, "state": {**others["state"], **part["state"]}})
    if state:
        raise ValueError(f"the state dict has state for {list(state)}, which no group lists")
    return parts


def _take(groups: list[Group], state: dict[Any, Any], first: int) -> StateDict:
    """Moves these groups' entries out of `state`, and numbers their parameters from `first`."""
    numbers = {key: number for number, key in enumerate(_keys(groups), first)}
    taken = {}
    for key, number in numbers.items():
        # torch.distributed.checkpoint loads a step that is no tensor under "0", not 0.
        if entry := {**state.pop(key, {}), **state.pop(str(key), {})}:
            taken[number] = entry
    groups = [{**group, "params": [numbers[key] for key in group["params"]]} for group in groups]
    return {"state": taken, "param_groups": groups}


def _keys(groups: list[Group]) -> list[Any]:
    return [key for group in groups for key in group["params"]]
