"""The metrics of a stored result: a preference model's score, and the PSNR to the exact result."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from s2fast.calibration.step_search import compute_psnr
from s2fast.cli.commands.compare.grid import Cell, Grid
from s2fast.cli.loading.model import DEMO_MODEL_NAME, translate_loading_errors
from s2fast.cli.loading.quantized_weights import reject_unscaled_model
from s2fast.cli.media import read_frames
from s2fast.errors import OptionError

SCORED_FRAME_COUNT = 8  # a video's score is the mean over this many evenly spaced frames


class Scorer:
    """A CLIP-style preference model. As in PickScore, a score is the model's logit for an image and a prompt."""

    def __init__(self, name: str) -> None:
        from transformers import AutoImageProcessor, AutoModel, AutoProcessor

        from s2fast.demo.model import SCORER_DIRECTORY

        self.name = name
        source = SCORER_DIRECTORY if name == DEMO_MODEL_NAME and not Path(name, "config.json").exists() else name
        with translate_loading_errors(name):
            self.model, loading_info = AutoModel.from_pretrained(
                source, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, output_loading_info=True
            )
            if not hasattr(self.model, "logit_scale") or not hasattr(self.model, "get_text_features"):
                raise OptionError(f"--scorer must be a CLIP-style model, but {name} is a {type(self.model).__name__}.")
            reject_unscaled_model(self.model, str(source))
            if missing_keys := sorted(loading_info["missing_keys"]):
                raise OptionError(
                    f"--scorer {name} lacks weights such as {missing_keys[0]}, so its scores would be random. "
                    "Select a complete checkpoint."
                )
            self.processor = AutoProcessor.from_pretrained(source, trust_remote_code=False)
            # Pillow even if torchvision is installed, which lacks the box filter and gives different scores.
            self.processor.image_processor = AutoImageProcessor.from_pretrained(
                source, backend="pil", trust_remote_code=False
            )
            if len(self.processor.tokenizer) <= len(self.processor.tokenizer.all_special_ids):
                raise OptionError(f"--scorer {name} has no tokenizer vocabulary. Add the tokenizer's files to it.")
            self("", [Image.new("RGB", (32, 32))])  # a processor that does not match the model fails here

    @torch.inference_mode()
    def __call__(self, prompt: str, frames: list[Image.Image]) -> float:
        indices = np.linspace(0, len(frames) - 1, min(SCORED_FRAME_COUNT, len(frames))).round().astype(int)
        inputs = self.processor(
            text=[prompt],
            images=[frames[index] for index in indices],
            padding="max_length",  # SigLIP was trained with it, and it does not affect CLIP
            truncation=True,
            max_length=self.model.config.text_config.max_position_embeddings,
            return_tensors="pt",
        )
        return float(self.model(**inputs.to(self.model.device)).logits_per_image.mean())


def compute_metrics(grid: Grid, scorer: Scorer | None, device: torch.device) -> None:
    """Set `score` and `psnr` of each cell. They come from the stored files, so a resumed run gets the same values.

    Without `scorer`, the scores of an earlier run remain, and new cells have none.
    """
    if scorer:
        scorer.model.to(device)
        for cell in tqdm(grid.cells, "Scoring", unit="result", leave=False, disable=None):
            cell.score = scorer(cell.record["prompt"], _read_cell_frames(cell))
        grid.scorer_name = scorer.name
    elif all(cell.score is None for cell in grid.cells):
        grid.scorer_name = None
    for setting in grid.settings:
        if setting.exact:
            for cell, exact_cell in zip(setting.cells, setting.exact.cells, strict=True):
                pixels, exact_pixels = _read_cell_pixels(cell), _read_cell_pixels(exact_cell)
                if pixels.shape != exact_pixels.shape:
                    raise OptionError(
                        f"{cell.path} and {exact_cell.path} differ in size or length, so they have no PSNR. "
                        "Delete or rename the edited file to generate it again."
                    )
                cell.psnr = compute_psnr(pixels, exact_pixels, peak=255)


def _read_cell_frames(cell: Cell) -> list[Image.Image]:
    assert cell.path is not None
    return [frame.convert("RGB") for frame in read_frames(cell.path)]


def _read_cell_pixels(cell: Cell) -> Tensor:
    """Return uint8 of shape (1, frames, height, width, 3)."""
    return torch.from_numpy(np.stack([np.asarray(frame) for frame in _read_cell_frames(cell)]))[None]
