"""DiT."""

from tests.census.builders import make_cfg_modes
from tests.census.entry import Entry
from tests.support.tiny import make_case

BLOCKS = {"transformer_blocks": "hidden_states"}
ENTRIES = {"DiTPipeline": Entry(lambda: make_case("dit", depth=6, batch=2), BLOCKS, make_cfg_modes(-3.0, ("cu",)))}
