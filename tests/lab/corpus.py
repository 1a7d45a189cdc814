"""Architectures from transformers, diffusers, peft and PyTorch Geometric, each built tiny.

A sample is a dict of the model's arguments. Each library is imported only when it is needed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn import functional
from torch.utils.data import default_collate

VOCABULARY, LENGTH, SAMPLES = 40, 8, 16


def own_loss(model, inputs):
    return model(**inputs).loss


@dataclass
class Architecture:
    build: Callable
    sample: Callable
    loss: Callable = own_loss
    collate: Callable = default_collate
    true_notices: tuple = ()  # parts of the notices that a run may give


BATCH_NORM, NO_MEAN = "batch norm sees", "the loss is no mean over samples"
DROPOUT_IS_OFF = "dropout is off in"


def tokens():
    return torch.randint(3, VOCABULARY, (LENGTH,))


def text():
    return dict.fromkeys(["input_ids", "labels"], tokens())


def masked_text():
    is_masked = torch.arange(LENGTH) <= torch.randint(LENGTH, ())
    return {"input_ids": tokens(), "labels": tokens().where(is_masked, -100)}


def labelled_text():
    return {"input_ids": tokens(), "labels": torch.randint(2, ())}


def translation():
    return {"input_ids": tokens(), "labels": tokens()}


def image():
    return {"pixel_values": torch.randn(3, 16, 16), "labels": torch.randint(2, ())}


def from_config(head, kind, **settings):
    import transformers

    config = transformers.AutoConfig.for_model(kind, **settings)
    return getattr(transformers, f"AutoModel{head}").from_config(config)


def transformer(head, kind, sample, true_notices=(), **settings):
    return Architecture(
        partial(from_config, head, kind, **settings), sample, true_notices=true_notices
    )


SIZES = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
WORDS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = SIZES | WORDS | {"num_key_value_heads": 1}
ENCODER_DECODER = WORDS | {"d_model": 16, "decoder_start_token_id": 1}
for side in ("encoder", "decoder"):
    ENCODER_DECODER |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
decoder = partial(transformer, "ForCausalLM", sample=text)
classifier = partial(transformer, "ForSequenceClassification", sample=labelled_text)
vision = partial(transformer, "ForImageClassification", sample=image)
PATCHES = {"image_size": 16, "patch_size": 4}

TRANSFORMERS = {
    "gpt2": decoder("gpt2", **SIZES | WORDS),
    "gpt_neox": decoder("gpt_neox", **SIZES | WORDS),
    "opt": decoder("opt", **SIZES | WORDS, ffn_dim=32, word_embed_proj_dim=16),
    "bloom": decoder("bloom", **SIZES | WORDS),
    "falcon": decoder("falcon", **SIZES | WORDS),
    "llama": decoder("llama", **GROUPED),
    "qwen2": decoder("qwen2", **GROUPED),
    "gemma2": decoder("gemma2", **GROUPED, head_dim=8),
    "mixtral": decoder("mixtral", **GROUPED, num_local_experts=4),
    "mamba": decoder("mamba", **WORDS, hidden_size=16, num_hidden_layers=2, state_size=4),
    "bert": classifier("bert", **SIZES | WORDS),
    "deberta": classifier("deberta-v2", **SIZES | WORDS, pooler_hidden_size=16),
    "roberta": transformer("ForMaskedLM", "roberta", masked_text, (NO_MEAN,), **SIZES | WORDS),
    "t5": transformer(
        "ForSeq2SeqLM",
        "t5",
        translation,
        **WORDS,
        d_model=16,
        d_kv=8,
        d_ff=32,
        num_layers=2,
        num_heads=2,
        decoder_start_token_id=0,
    ),
    "bart": transformer("ForSeq2SeqLM", "bart", translation, **ENCODER_DECODER),
    "whisper": transformer(
        "ForSpeechSeq2Seq",
        "whisper",
        lambda: {"input_features": torch.randn(4, 16), "labels": tokens()},
        **ENCODER_DECODER,
        num_mel_bins=4,
        max_source_positions=8,
    ),
    "wav2vec2": transformer(
        "ForAudioClassification",
        "wav2vec2",
        lambda: {"input_values": torch.randn(64), "labels": torch.randint(2, ())},
        **SIZES,
        conv_dim=(8, 8),
        conv_stride=(2, 2),
        conv_kernel=(3, 3),
        mask_time_prob=0,
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        layerdrop=0,
    ),
    "vit": vision("vit", **SIZES | PATCHES),
    "swin": vision("swin", **PATCHES, embed_dim=8, depths=[1, 1], num_heads=[1, 2], window_size=2),
    "convnext": vision("convnext", num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]),
    "resnet": vision(
        "resnet", true_notices=(BATCH_NORM,), embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]
    ),
    "clip": Architecture(
        partial(
            from_config,
            "",
            "clip",
            text_config=SIZES | WORDS,
            vision_config=SIZES | PATCHES,
            projection_dim=8,
        ),
        lambda: {"input_ids": tokens(), "pixel_values": torch.randn(3, 16, 16)},
        lambda model, inputs: model(**inputs, return_loss=True).loss,
        true_notices=(NO_MEAN,),
    ),
}


def from_diffusers(name, **settings):
    import diffusers

    return getattr(diffusers, name)(**settings)


def denoising(model, inputs):
    images = inputs.pop("images")
    noise, times = torch.randn_like(images), torch.randint(100, (len(images),))
    return functional.mse_loss(model(images + noise, times, **inputs).sample, noise)


def reconstruction(model, inputs):
    return functional.mse_loss(model(inputs["images"]).sample, inputs["images"])


def diffuser(name, loss, conditions=dict, **settings):
    def sample():
        return {"images": torch.randn(3, 8, 8), **conditions()}

    return Architecture(
        partial(from_diffusers, name, in_channels=3, out_channels=3, **settings), sample, loss
    )


STAGES = {"block_out_channels": (8, 8), "norm_num_groups": 2, "layers_per_block": 1}
CODER = STAGES | {
    "down_block_types": ["DownEncoderBlock2D"] * 2,
    "up_block_types": ["UpDecoderBlock2D"] * 2,
}
DIFFUSERS = {
    "unet": diffuser(
        "UNet2DModel",
        denoising,
        **STAGES,
        down_block_types=["DownBlock2D", "AttnDownBlock2D"],
        up_block_types=["AttnUpBlock2D", "UpBlock2D"],
    ),
    "conditional_unet": diffuser(
        "UNet2DConditionModel",
        denoising,
        lambda: {"encoder_hidden_states": torch.randn(2, 8)},
        **STAGES,
        down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"],
        up_block_types=["UpBlock2D", "CrossAttnUpBlock2D"],
        cross_attention_dim=8,
        attention_head_dim=2,
    ),
    "dit": diffuser(
        "DiTTransformer2DModel",
        denoising,
        lambda: {"class_labels": torch.randint(4, ())},
        num_attention_heads=2,
        attention_head_dim=8,
        num_layers=2,
        sample_size=8,
        num_embeds_ada_norm=4,
    ),
    "autoencoder": diffuser("AutoencoderKL", reconstruction, **CODER),
    "vq_autoencoder": diffuser("VQModel", reconstruction, **CODER, num_vq_embeddings=8),
}


def with_adapter(base, method, **settings):
    import peft

    config = getattr(peft, method)(task_type="CAUSAL_LM", **settings)
    return peft.get_peft_model(
        TRANSFORMERS[base].build().eval(), config
    )  # as from_pretrained leaves it


def adapted(base, method, true_notices=(), **settings):
    return Architecture(
        partial(with_adapter, base, method, **settings), text, true_notices=true_notices
    )


PEFT = {
    "lora": adapted("llama", "LoraConfig", r=2, lora_dropout=0.1),
    "dora": adapted("qwen2", "LoraConfig", r=2, use_dora=True),
    "ia3": adapted("llama", "IA3Config"),
    "prompt_tuning": adapted("gpt2", "PromptTuningConfig", (DROPOUT_IS_OFF,), num_virtual_tokens=2),
    "prefix_tuning": adapted("llama", "PrefixTuningConfig", num_virtual_tokens=2),
}


def from_geometric(name, **settings):
    from torch_geometric.nn import models

    return getattr(models, name)(4, 8, num_layers=2, out_channels=2, **settings)


def graph():
    from torch_geometric.data import Data

    nodes = int(torch.randint(3, 9, ()))
    edges = torch.randint(nodes, (2, 2 * nodes))
    return Data(
        torch.randn(nodes, 4), edges, y=torch.randint(2, (1,)), classes=torch.randint(2, (nodes,))
    )


def collate_graphs(graphs):
    from torch_geometric.data import Batch

    return Batch.from_data_list(graphs)


def graph_loss(model, graphs):
    from torch_geometric.nn import global_mean_pool

    return functional.cross_entropy(
        global_mean_pool(model(graphs.x, graphs.edge_index), graphs.batch), graphs.y
    )


def node_loss(model, graphs):
    return functional.cross_entropy(model(graphs.x, graphs.edge_index), graphs.classes)


def geometric(name, loss, true_notices=(), **settings):
    return Architecture(
        partial(from_geometric, name, **settings), graph, loss, collate_graphs, true_notices
    )


GEOMETRIC = {
    "gcn": geometric("GCN", graph_loss),
    "gat": geometric("GAT", graph_loss, heads=2, dropout=0.1),
    "gin": geometric("GIN", graph_loss, (BATCH_NORM,), norm="batch_norm"),
    "graph_sage": geometric("GraphSAGE", node_loss, (NO_MEAN,)),
}

LIBRARIES = [TRANSFORMERS, DIFFUSERS, PEFT, GEOMETRIC]
ARCHITECTURES = {name: each for library in LIBRARIES for name, each in library.items()}


def model(name):
    return ARCHITECTURES[name].build()


class Data:
    def __init__(self, name):
        torch.manual_seed(1)
        self.train, self.val = (
            [ARCHITECTURES[name].sample() for _ in range(size)] for size in (SAMPLES, 8)
        )
        self.collate = ARCHITECTURES[name].collate


def task(model, batch, name, seeds_itself=False):
    if seeds_itself:  # so that a loop by hand can have the same dropout and noise
        torch.manual_seed(0)
    return ARCHITECTURES[name].loss(model, batch)
