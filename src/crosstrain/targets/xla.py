"""A TPU under PyTorch/XLA. Compared with the CPU runtime of torch_xla 2.9; never run on a TPU."""

from crosstrain.targets.description import Target

_ARITHMETIC = "add sub rsub subtract mul multiply div rdiv divide truediv true_divide pow l1_loss"

TARGET = Target(
    kind="xla",
    title="XLA",
    noun="XLA device",
    software="torch_xla",
    versions={"2.9": "lazy", "2.6": "lazy"},
    modes=("lazy", "eager"),
    package="torch_xla",
    entry_module="torch_xla",
    choice="device = torch_xla.device()",
    pins_memory=False,
    memory_bytes=16 * 2**30,
    backend="xla",
    is_accelerator=False,
    unlisted="fallback",
    tables_from="torch_xla 2.9",
    float64_caveat="a TPU has no true float64, and some operators refuse it",
    mixes_floats=True,
    host_operands=frozenset(_ARITHMETIC.split()),
    takes_host_generator=True,
    compiles_subscripts=True,
    replaces_parameters=True,
    mark_step="torch_xla.sync()",
)
