"""Changes how a loader reads samples and makes batches. All of these change what is learned."""

from __future__ import annotations

import libcst as cst

from crosstrain.edits.changes import IT
from crosstrain.edits.draft import Draft
from crosstrain.edits.kinds import edits
from crosstrain.edits.nodes import Node, only, require

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def loader_call(draft: Draft, fact: str = "loader") -> Node:
    """The call that makes the loader, if it shows all of its arguments that matter."""
    draft.is_unsafe = True
    call = draft.call(draft.facts[fact])
    require(call.qualified.startswith("torch.utils.data.") and call.name == "DataLoader" and len(call.positional) < 4)
    return call


@edits("collate")
def pad_batches(draft: Draft) -> str:
    loader = loader_call(draft)
    require(not draft.facts.get("has_collate_fn"))
    collate = draft.spell("crosstrain.data.collate", loader, module="crosstrain.data")
    if options := ", ".join(f"{key}={value!r}" for key, value in draft.facts.get("options", {}).items()):
        collate = f"{draft.spell('functools.partial', loader)}({collate}, {options})"
    draft.set_keyword(loader, "collate_fn", collate)
    return "pad each batch to its longest sample"


@edits("unreadable")
def skip_samples(draft: Draft) -> str:
    loader = loader_call(draft)
    skipping = draft.spell("crosstrain.data.SkipUnreadable", loader, module="crosstrain.data")
    draft.replace(require(loader.argument(0, "dataset")), f"{skipping}({IT})")
    return "leave out the samples that cannot be read"


@edits("drop-last")
def drop_last(draft: Draft) -> str:
    loader = loader_call(draft)
    require("batch_sampler" not in loader.keywords)
    draft.set_keyword(loader, "drop_last", "True")
    return "leave out the short last batch"


@edits("channels")
def convert_images(draft: Draft) -> str:
    reader = draft.function(draft.facts["getitem"])
    around = (reader, reader.up(cst.ClassDef) or reader, reader.source.root)
    opens = ([call for call in node.calls("open") if call.qualified == "PIL.Image.open"] for node in around)
    opened = only(next(filter(None, opens), []))
    mode = require(_MODES.get(draft.facts["channels"]))
    draft.extend(opened, f'.convert("{mode}")')
    draft.is_unsafe = True
    return f"convert every image to {mode}"
