"""Which parameters depart from the general rule of placement. Only what every trial agrees on is listed."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torchgen
from torchgen.gen import parse_native_yaml
from torchgen.model import DeviceCheckType, DispatchKey

from crosstrain.virtual import placement
from oracle import recording
from oracle.natives import Native

_COLUMNS = ("no_host_scalar", "anywhere", "on_the_host")
_INTERNAL = re.compile(r"^_|backward|cudnn|miopen|slow_conv|_jvp|_forward|_cachemask")
Votes = dict[tuple[str, str, str], set[bool]]
"""For an operator, a parameter and a column: whether each piece of evidence would list the parameter there."""

# From torch's source, for calls that no recording holds.
_FROM_THE_SOURCE = {
    "anywhere": """
        _foreach_addcdiv.scalars _foreach_addcmul.scalars _foreach_copy_.src _pad_packed_sequence.batch_sizes
        copy_.src ctc_loss.targets ctc_loss.input_lengths ctc_loss.target_lengths fill.value fill_.value
        gru.batch_sizes lstm.batch_sizes rnn_relu.batch_sizes rnn_tanh.batch_sizes slice_scatter.src
        as_strided_scatter.src _fused_adam_.lr _fused_adamw_.lr _fused_sgd_.lr _fused_adagrad_.lr
    """,
    "on_the_host": "_pack_padded_sequence.lengths apply_.self map_.self map2_.self numpy.self",
    "no_host_scalar": "meshgrid.tensors stack.tensors",
}


def rows(natives: list[Native]) -> list[dict[str, str]]:
    votes: Votes = defaultdict(set)
    # Some kernels skip their check of devices when they are given `out`.
    for native in (n for n in natives if n.call.name not in placement._SPECIAL and "out" not in n.call.kwargs):
        for parameter, column, vote in _votes(native):
            votes[native.call.name, parameter, column].add(vote)
    _share_with_in_place(votes)
    wrappers = {}
    for operator, parameter, wrapper in _checked_by_wrappers():
        votes.setdefault((operator, parameter, "no_host_scalar"), {True})
        wrappers[operator] = wrapper
    for column, facts in _FROM_THE_SOURCE.items():
        for operator, parameter in (fact.split(".") for fact in facts.split()):
            votes.setdefault((operator, parameter, column), {True})
    listed: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for (operator, parameter, column), cast in sorted(votes.items()):
        is_moot = column == "no_host_scalar" and votes.get((operator, parameter, "anywhere")) == {True}
        if cast == {True} and not is_moot:
            listed[operator][column].append(parameter)
        elif len(cast) > 1:
            print(f"trials differ: {operator}({parameter}) {column}")
    return [
        {"operator": operator, **{c: " ".join(row[c]) for c in _COLUMNS}, "wrapper": wrappers.get(operator, "")}
        for operator, row in listed.items()
    ]


def _votes(native: Native) -> Iterator[tuple[str, str, bool]]:
    """From the trials in which one tensor is apart from all others, beside the same call with none apart."""
    outcomes, nodes = native.entry["outcomes"], [node for _, node in recording.tensors(native.entry)]
    written = set(map(id, native.call.written()))
    if len(nodes) < 2 or not all(node["tensor"] for node in nodes):
        return
    for index, operand in enumerate(native.operands):
        if operand is None or operand.is_number:
            continue

        def outcome(one: str, rest: str, index: int = index) -> str | None:
            return outcomes.get(f"place:{rest * index}{one}{rest * (len(nodes) - index - 1)}")  # type: ignore[no-any-return]

        is_scalar = not nodes[index]["shape"]
        if _failed(outcome("g", "g")):
            if outcome("c", "g") and not _failed(outcome("c", "g")) and index > 0:
                yield operand.parameter, "on_the_host", True
            continue
        for host, device in ("cg", "CG"):
            apart, together = outcome(host, "g"), outcome(device, "g")
            is_read_scalar = (is_scalar or host == "C") and id(operand.tensor) not in written
            if apart and together and not _failed(together) and is_read_scalar:
                yield operand.parameter, "no_host_scalar", _failed(apart)
        apart, alone = outcome("c", "g"), outcome("g", "c")
        if index > 0 and apart and alone:
            yield operand.parameter, "anywhere", not _failed(apart) and alone.startswith("cpu")


def _failed(outcome: str | None) -> bool:
    return outcome in ("error", "crash")


def _share_with_in_place(votes: Votes) -> None:
    """`add_` and `add` have one kernel, so each speaks for the other where that has no trial of its own."""
    operators = {operator for operator, _, _ in votes}
    for (operator, parameter, column), cast in list(votes.items()):
        twin = operator[:-1] if operator.endswith("_") else f"{operator}_"
        if twin in operators:
            votes.setdefault((twin, parameter, column), cast)


def _checked_by_wrappers() -> Iterator[tuple[str, str, str]]:
    """torch generates a check for each CUDA kernel that does not opt out: all tensors on one device, scalars too."""
    folder = Path(torchgen.__file__).parent / "packaged/ATen/native"
    parsed = parse_native_yaml(str(folder / "native_functions.yaml"), str(folder / "tags.yaml"))
    with_kernel = parsed.backend_indices[DispatchKey.CUDA].index
    checked: dict[tuple[str, str], set[bool]] = defaultdict(set)
    for function in parsed.native_functions:
        name, arguments = str(function.func.name.name), function.func.arguments
        tensors = [argument.name for argument in arguments.flat_positional if argument.type.is_tensor_like()]
        if len(tensors) > 1 or "Tensor[]" in str(arguments.flat_positional[:1] and arguments.flat_positional[0]):
            has_kernel = function.func.name in with_kernel or function.structured_delegate in with_kernel
            for parameter in () if arguments.out or _INTERNAL.search(name) else tensors:
                checked[name, parameter].add(has_kernel and function.device_check == DeviceCheckType.ExactSame)
    for (name, parameter), overloads in checked.items():
        if overloads == {True}:
            yield name, parameter, name
