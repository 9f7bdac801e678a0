"""The registry of fused blocks. Each file here has the fused forwards of one model family.

A spec is selected by the block's class, so it applies to every model that has that class. To add a model:

1. Copy the file of the most similar block. `dit.py` is the shortest, and `flux.py` has joint attention.
2. Write `forward(ops, block, ...)` with `BlockOps` and `Modulation`. Its other parameters must have the names that
   the block's forward uses. A call with an argument that it does not name runs the stock block.
3. In the file's `SPECS`, add a `FusedBlockSpec` that lists every module in the block. A block with any other module
   runs stock.
4. Add the file's `SPECS` to `FUSED_BLOCK_SPECS` below.
5. Add a tiny model to `MODEL_FACTORIES` in `tests/blocks/tiny_models.py`. The tests compare it with the stock forward.
"""

from torch import nn

from s2fast.blocks.errors import UnsupportedBlockError
from s2fast.blocks.fused.models import (
    chroma,
    cogvideox,
    dit,
    flux,
    flux2,
    hunyuan_video,
    ltx,
    ltx2,
    pixart,
    qwen,
    sana,
    sd3,
    wan,
    z_image,
)
from s2fast.blocks.fused.spec import FusedBlockSpec

FUSED_BLOCK_SPECS: tuple[FusedBlockSpec, ...] = (
    *chroma.SPECS,
    *cogvideox.SPECS,
    *dit.SPECS,
    *flux.SPECS,
    *flux2.SPECS,
    *hunyuan_video.SPECS,
    *ltx.SPECS,
    *ltx2.SPECS,
    *pixart.SPECS,
    *qwen.SPECS,
    *sana.SPECS,
    *sd3.SPECS,
    *wan.SPECS,
    *z_image.SPECS,
)


def get_fused_block_spec(block: nn.Module) -> FusedBlockSpec:
    """Return the spec for the block's class. If the class has several, the block's `norm_type` selects one."""
    class_name = type(block).__name__
    specs = [spec for spec in FUSED_BLOCK_SPECS if class_name in spec.module_classes[""].split()]
    if not specs:
        raise UnsupportedBlockError(f"s2fast has no fused {class_name}")
    norm_type = vars(block).get("norm_type")
    return next((spec for spec in specs if spec.assumed_attributes.get("norm_type") == norm_type), specs[0])
