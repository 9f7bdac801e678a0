"""Trains the bundled scorer, a tiny CLIP of Fashion-MNIST: `python -m s2fast.demo.train_scorer --out DIR`.

Like a preference model, it learns which text matches an image, and to score an image above a degraded copy.
"""

from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from torch import Tensor, nn
from tqdm import trange

from s2fast.demo.model import CLASSES
from s2fast.demo.train import read_split, run_script

BATCH_SIZE = 96


def create_processor() -> transformers.CLIPProcessor:
    """Return a processor whose vocabulary is the classes' names and indices."""
    words = dict.fromkeys(["<unk>", *" ".join(CLASSES).lower().split(), *map(str, range(len(CLASSES))), "<end>"])
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing("$A <end>", special_tokens=[("<end>", len(words) - 1)])
    fast_tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", pad_token="<end>"
    )
    # A box filter recovers the model's 28×28 pixels from an upscaled image.
    image_processor = transformers.CLIPImageProcessorPil(
        size=28, crop_size=28, resample=4, image_mean=0.5, image_std=0.5
    )
    return transformers.CLIPProcessor(image_processor, fast_tokenizer)


def degrade_images(images: Tensor) -> Tensor:
    """Return `images` (B, 1, 28, 28) in [-1, 1], each with a random amount of blur, fading, noise or contrast."""
    blurred = nn.functional.avg_pool2d(images, 3, stride=1, padding=1, count_include_pad=False)
    variants = torch.stack([blurred, (images + 1) * 0.6 - 1, images + 0.3 * torch.randn_like(images), images * 2 + 1])
    degraded = variants[torch.randint(len(variants), (len(images),)), range(len(images))]
    return torch.lerp(images, degraded, torch.rand(len(images), 1, 1, 1)).clamp(-1, 1)


def train_model(data_directory: Path, output_directory: Path, step_count: int) -> None:
    torch.manual_seed(0)
    processor, (images, labels) = create_processor(), read_split(data_directory, "train")
    eos_token_id = processor.tokenizer.eos_token_id
    text_config = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    text_config |= {
        "vocab_size": eos_token_id + 1,
        "max_position_embeddings": 8,
        "eos_token_id": eos_token_id,
        "bos_token_id": 0,
    }
    vision_config = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 3}
    vision_config |= {"image_size": 28, "patch_size": 7}
    model = transformers.CLIPModel(
        transformers.CLIPConfig(text_config=text_config, vision_config=vision_config, projection_dim=16)
    )
    spellings = [CLASSES, [str(i) for i in range(len(CLASSES))]]
    texts = [processor.tokenizer(list(names), padding=True, return_tensors="pt") for names in spellings]

    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    lr_scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, step_count, pct_start=0.1)
    for step in trange(step_count, mininterval=5):
        indices = torch.randint(len(images), (BATCH_SIZE,))
        pixel_values = torch.cat([images[indices], degrade_images(images[indices])]).expand(-1, 3, -1, -1)
        clean_logits, degraded_logits = model(**texts[step % 2], pixel_values=pixel_values).logits_per_image.chunk(2)
        degraded_margins = (degraded_logits - clean_logits).gather(1, labels[indices, None])
        preference_loss = nn.functional.softplus(degraded_margins).mean()
        optimizer.zero_grad()
        (nn.functional.cross_entropy(clean_logits, labels[indices]) + preference_loss).backward()
        optimizer.step()
        lr_scheduler.step()

    images, labels = read_split(data_directory, "t10k")
    with torch.inference_mode():
        clean_logits, degraded_logits = (
            model(**texts[0], pixel_values=x.expand(-1, 3, -1, -1)).logits_per_image
            for x in (images, degrade_images(images))
        )
    is_correct = clean_logits.argmax(1) == labels
    is_preferred = (clean_logits - degraded_logits).gather(1, labels[:, None]) > 0
    print(f"Test accuracy: {is_correct.float().mean():.1%}. Preference accuracy: {is_preferred.float().mean():.1%}.")
    model.half().save_pretrained(output_directory)
    processor.save_pretrained(output_directory)


if __name__ == "__main__":
    run_script(train_model, __doc__, default_step_count=4000)
