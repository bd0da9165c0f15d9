"""Real models with a batch and a loss. They are built from their configurations, with random
weights, so nothing is downloaded."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers as hf
from torch import Tensor, nn


class Task(NamedTuple):
    model: nn.Module
    batch: dict[str, Any]
    size: str

    def loss(self, model: Callable[..., Any]) -> Tensor:
        output = model(**self.batch)
        return output.square().mean() if isinstance(output, Tensor) else output.loss

    def part(self, index: int) -> "Task":
        """One of four smaller batches: a quarter of the tokens, or of the images."""
        axis = 0 if "pixel_values" in self.batch else -1
        batch = {
            name: value.chunk(4, axis)[index].clone() if isinstance(value, Tensor) else value
            for name, value in self.batch.items()
        }
        return self._replace(batch=batch)


def _text(model: nn.Module, batch: int, length: int) -> Task:
    tokens = torch.randint(model.config.vocab_size, (batch, length))
    arguments = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    return Task(model, arguments, f"{batch} × {length} tokens")


def _images(model: nn.Module, batch: int) -> Task:
    images = torch.randn(batch, 3, 224, 224)
    labels = torch.randint(model.config.num_labels, (batch,))
    return Task(model, {"pixel_values": images, "labels": labels}, f"{batch} images")


def smollm2_135m() -> Task:
    config = hf.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        rms_norm_eps=1e-5,
        tie_word_embeddings=True,
    )
    return _text(hf.LlamaForCausalLM(config), 2, 256)


def distilgpt2() -> Task:
    return _text(hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=6)), 2, 256)


def flan_t5_small() -> Task:
    config = hf.T5Config(
        d_ff=1024,
        num_layers=8,
        num_heads=6,
        feed_forward_proj="gated-gelu",
        decoder_start_token_id=0,
    )
    return _text(hf.T5ForConditionalGeneration(config), 2, 256)


def vit_small() -> Task:
    config = hf.ViTConfig(
        hidden_size=384, num_attention_heads=6, intermediate_size=1536, num_labels=1000
    )
    return _images(hf.ViTForImageClassification(config), 8)


def efficientnet_b0() -> Task:
    config = hf.EfficientNetConfig(
        width_coefficient=1.0,
        depth_coefficient=1.0,
        hidden_dim=1280,
        dropout_rate=0.2,
        num_labels=1000,
    )
    model = hf.EfficientNetForImageClassification(config)
    for module in model.modules():  # Transformers starts their weights near 0, and signals vanish
        if isinstance(module, nn.BatchNorm2d):
            module.reset_parameters()
    return _images(model, 8)


def convnext_v2_atto() -> Task:
    config = hf.ConvNextV2Config(
        hidden_sizes=[40, 80, 160, 320], depths=[2, 2, 6, 2], num_labels=1000
    )
    return _images(hf.ConvNextV2ForImageClassification(config), 16)


def resnet18() -> Task:
    config = hf.ResNetConfig(
        hidden_sizes=[64, 128, 256, 512], depths=[2] * 4, layer_type="basic", num_labels=1000
    )
    return _images(hf.ResNetForImageClassification(config), 16)


def dac_decoder() -> Task:
    decoder = hf.DacModel(hf.DacConfig()).decoder
    return Task(decoder, {"hidden_state": torch.randn(1, 1024, 32)}, "16,384 samples")


TASKS: dict[str, Callable[[], Task]] = {
    build.__name__: build
    for build in (
        smollm2_135m,
        distilgpt2,
        flan_t5_small,
        vit_small,
        efficientnet_b0,
        convnext_v2_atto,
        resnet18,
        dac_decoder,
    )
}
