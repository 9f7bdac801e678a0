"""Complete pipelines, with tiny text encoders and VAEs, that `save_pretrained` can write."""

import string

import diffusers
import torch
import transformers
from tokenizers import Tokenizer
from tokenizers.models import BPE

from tests.support.tiny import make_case


def build_sd3():
    letters = [*string.ascii_lowercase, *(letter + "</w>" for letter in string.ascii_lowercase)]
    vocabulary = {token: i for i, token in enumerate(["<|startoftext|>", *letters, "<|endoftext|>"])}
    tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=16)
    sizes = {"hidden_size": 4, "intermediate_size": 4, "projection_dim": 4, "num_attention_heads": 1}
    config = transformers.CLIPTextConfig(vocab_size=54, num_hidden_layers=2, bos_token_id=0, eos_token_id=53, **sizes)
    encoder = transformers.CLIPTextModelWithProjection(config)
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4, shift_factor=0.0)
    components = {"text_encoder": encoder, "text_encoder_2": encoder, "tokenizer": tokenizer, "tokenizer_2": tokenizer}
    return diffusers.StableDiffusion3Pipeline(**make_case("sd3").pipe.components | components | {"vae": vae})


def build_wan():
    vocabulary = {token: i for i, token in enumerate(["<pad>", *string.ascii_lowercase])}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(BPE(vocabulary, [])), pad_token="<pad>")
    config = transformers.UMT5Config(vocab_size=27, d_model=12, d_kv=4, d_ff=4, num_layers=1, num_heads=1)
    statistics = {"latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    vae = diffusers.AutoencoderKLWan(base_dim=3, z_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1, **statistics)
    components = {"text_encoder": transformers.UMT5EncoderModel(config), "tokenizer": tokenizer, "vae": vae}
    return diffusers.WanPipeline(**make_case("wan2.1").pipe.components | components)


def build_dit():
    pipe = make_case("dit").pipe
    pipe.register_to_config(id2label={1: "goldfish, Carassius auratus"})
    return pipe


def save_pipeline(build, directory, **options):
    """Save the pipeline that `build()` returns, with seeded weights, and return `directory` as a string."""
    torch.manual_seed(0)
    build().save_pretrained(directory, **options)
    return str(directory)
