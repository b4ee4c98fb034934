"""Compares fuse_loss and fuse_lm_head with stock, on every architecture in transformers.

    python -m tests.support.architectures                    # carries on where the last run stopped
    python -m tests.support.architectures --again refused    # runs those with this verdict again
    python -m tests.support.architectures BertForMaskedLM    # runs these again

Each is built with random weights from its default config, made tiny, in a process of its own.
A result that equals stock's is "equal" for fuse_loss. For fuse_lm_head it is "skipped" if no logits
were computed, and "fell back" if they were.
"""

import argparse
import collections
import copy
import functools
import inspect
import json
import multiprocessing
import re
import resource
import warnings
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

from fused_ce.integrations.transformers import fuse_lm_head, fuse_loss

from .trainers import enliven, fusion_of

TASKS = ("CAUSAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT")
FUNCTIONS = {"fuse_loss": fuse_loss, "fuse_lm_head": functools.partial(fuse_lm_head, metrics=True)}
FAILURES = ("wrong", "crashed", "unfused")
VOCABULARY, BATCH, LENGTH = 131, 2, 8
MAX_PARAMETERS, MAX_BYTES, MAX_SECONDS = 30e6, 6 << 30, 60

# The first pattern that matches a setting's name gives its upper limit.
LIMITS = {
    r"(.*_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r".*(kv_shared|nextn_predict|mtp)_layers": 0,
    r"(.*_)?(layers?|depth|num_blocks)": 2,
    r".*(shared_experts?|n_group|topk_group|first_k_dense_replace)": 1,
    r".*(experts_per_tok(en)?|top_k(_experts)?|moe_topk|moe_k)": 2,
    r"(.*_)?experts": 4,
    r"(.*_)?n?heads?(_kv)?": 2,
    r"qk_(no|ro)pe_head_dim|rotary_dim": 8,
    r".*(head_dim|head_size|d_head|d_kv|kv_channels|lora_rank|state_size|d_state|chunk_size)": 16,
    r".*(intermediate.*|ffn.*(dim|size)|d_?ff|[dn]_inner|mlp_dim|dim_ff|feed_forward_size)": 48,
    r".*(hidden_size.*|hidden_dim|d_model|n_embd|emb(ed|edding)?_(dim|size)|projection_dim)": 32,
    r"dim|.*_width|d_latents|num_latents|output_dim": 32,
    r"max_position_embeddings|n_positions|max_seq_len": 512,
    r"(base|latent)_channels|num_filters|word_embed_proj_dim|.*_group_vocab": 32,
}
# Settings that must agree with those above.
EXACT = {
    r"(mamba_n?(um)?_?heads|n_mamba_heads)": 4,
    r"mamba_d_ssm": 64,
    r"mamba_(d_head|headdim)": 16,
    r"(mamba_)?n_groups": 1,
    r"(initializer_range|init_std)": 0.2,
}
# What some default configs leave as None, though their models need it.
MISSING = {
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "decoder_start_token_id": 0,
    "head_dim": 16,
    "num_key_value_heads": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "attn_layer_indices": [1],
    "layer_types": ["full_attention"] * 2,
    "image_token_index": 120,
    "image_token_id": 120,
    "video_token_index": 120,
    "video_token_id": 120,
    "default_language": "en_XX",
    "vocabulary_map": {
        "<image>": 3,
        "IMGIMGBZ": 110,
        "IMGIMGCZ": 111,
        "<|visual token 000001|>": 112,
    },
}
# Settings that no rule above gets right, by model type.
SPECIAL = {
    "bailing_hybrid": {"head_dim": 8, "num_expert_group": 1},
    "deepseek_v2": {"head_dim": 8},
    "florence_vision": {"embed_dim": (32,) * 4, "depths": (1,) * 4},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "kosmos-2": {"latent_query_num": 2},
    "mamba2": {"num_heads": 4},
    "perceiver": {"max_position_embeddings": LENGTH},
    "pp_formulanet_vision": {"initializer_range": 0.02},  # or float32 gradients are noise
    # It seeds its own dropout from the clock.
    "reformer": {
        "axial_pos_embds": False,
        "hash_seed": 0,
        "hidden_dropout_prob": 0.0,
        "local_attention_probs_dropout_prob": 0.0,
    },
    "xlstm": {"qk_dim_factor": 1.0, "hidden_size": 128, "embedding_dim": 128},
    "zamba2": {"hybrid_layer_ids": [1], "attention_hidden_size": 64, "attention_head_dim": 32},
}


def architectures():
    """Each class's name, with its task."""
    found = {}
    for task in TASKS:
        for names in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").values():
            for name in [names] if isinstance(names, str) else names:
                found.setdefault(name, task)
    return found


def first_match(table, name):
    return next((v for pattern, v in table.items() if re.fullmatch(pattern, name)), None)


def shrink(config, keep):
    """Changes every setting that `keep` does not match, in the config and those within it."""
    settings = vars(config)
    depths = {v for k, v in settings.items() if type(v) is int and first_match(LIMITS, k) == 2}
    for name, value in list(settings.items()):
        limit, exact = first_match(LIMITS, name), first_match(EXACT, name)
        if isinstance(value, transformers.PreTrainedConfig):
            shrink(value, keep)
        elif re.fullmatch(keep, name):
            continue
        elif value is None and name in MISSING:
            settings[name] = MISSING[name]
        elif exact is not None and type(value) is type(exact):
            settings[name] = exact
        elif limit is not None and type(value) is int:
            settings[name] = min(value, limit)
        elif re.fullmatch(r".*token_(id|index)|pad_index", name):
            if type(value) is int and value >= VOCABULARY:
                settings[name] = VOCABULARY - 1 - value % 20
        elif isinstance(value, (list, tuple)) and len(value) in depths and len(value) > 2:
            # One entry for each layer. Two kinds of layer are kept, if there are two.
            other = next((v for v in value if v != value[0]), value[0])
            settings[name] = [value[0], other]
        elif name == "rope_parameters" and value and "rope_type" in value:
            half = value.get("partial_rotary_factor", 1.0) < 1
            value["mrope_section"] = [2, 1, 1] if half else [2, 3, 3]
    for name in ("pad_token_id", "decoder_start_token_id", "vision_start_token_id"):
        if not hasattr(config, name):
            settings[name] = 0
    if type(settings.get("patch_size")) is type(settings.get("image_size")) is int:
        settings["image_size"] = min(settings["image_size"], 8 * settings["patch_size"])
    settings.update(SPECIAL.get(config.model_type, {}))
    return config


def default_config(model_class):
    kind = model_class.config_class
    if not hasattr(kind, "from_encoder_decoder_configs"):
        return kind()
    encoders = {"vision": "vit", "speech": "wav2vec2"}
    encoder = transformers.AutoConfig.for_model(encoders.get(kind.model_type.split("-")[0], "bert"))
    return kind.from_encoder_decoder_configs(encoder, transformers.BertConfig())


def candidate_models(name, task):
    """Ever less is changed, since some settings depend on others in ways that names do not show."""
    model_class = getattr(transformers, name)
    heads, layers = r".*(head|rotary).*", r".*(layer|block|depth).*"
    for keep in ("", layers, r".*head_(dim|size)", heads, f"{heads}|.*hidden_size|d_model"):

        def build(keep=keep):
            config = shrink(default_config(model_class), keep)
            if task == "CAUSAL_LM" and hasattr(config, "is_decoder"):
                config.is_decoder = True
            with torch.device("meta"):
                size = sum(p.numel() for p in model_class(copy.deepcopy(config)).parameters())
            if size > MAX_PARAMETERS:
                raise MemoryError(f"{size} parameters")
            torch.manual_seed(0)
            return enliven(model_class(config).float().train())

        yield build


def setting(config, *names):
    """The first of these that the config, or one within it, has."""
    inner = [v for v in vars(config).values() if isinstance(v, transformers.PreTrainedConfig)]
    values = (getattr(each, name, None) for name in names for each in (config, *inner))
    return next((value for value in values if isinstance(value, int)), None)


def candidate_batches(model):
    config, takes = model.config, inspect.signature(model.forward).parameters
    generator = torch.Generator().manual_seed(0)

    def noise(*shape):
        return torch.randn(BATCH, *shape, generator=generator)

    tokens = torch.randint(5, 60, (BATCH, LENGTH), generator=generator)
    labels = torch.randint(5, 60, (BATCH, LENGTH), generator=generator)
    labels[0, -2:] = -100
    text = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    side = setting(config, "image_size") or 32
    bins = setting(config, "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim")
    frames = 2 * (setting(config, "max_source_positions") or 32)
    image = {"pixel_values": noise(3, side, side)}
    video = {"pixel_values": noise(1, 3, side, side)}
    inputs = [
        text,
        text | image,
        text | image | {"qformer_input_ids": tokens},
        text | image | {"image_embeds_position_mask": (torch.arange(LENGTH) < 2).repeat(BATCH, 1)},
        text | video | {"qformer_input_ids": tokens},
        text | video | {"image_attention_mask": torch.ones(BATCH, LENGTH, 1)},
        text | {"mm_token_type_ids": torch.zeros_like(tokens)},
        text | {"bbox": torch.zeros(BATCH, LENGTH, 4)},
        image,
        {
            "flattened_patches": noise(
                4, 2 + (setting(config, "patch_embed_hidden_size") or 0)
            ).abs()
        },
        {"input_features": noise(bins or 80, frames)},
        {"input_features": noise(64, bins or 80)},
        {"input_values": noise(4000)},
    ]
    for extra in ({}, {"decoder_input_ids": tokens}):
        for given in inputs:
            if next(iter(given)) in takes:
                yield given | extra | {"labels": labels}
    channels = setting(getattr(config, "decoder_config", config), "num_channels")
    if channels and "decoder_input_ids" in takes:
        yield text | {
            "decoder_input_ids": tokens[..., None].repeat(1, 1, channels),
            "labels": labels.repeat(channels, 1),
        }
    codebooks = setting(config, "num_codebooks")
    if codebooks:
        yield {
            "input_ids": tokens.repeat(codebooks, 1),
            "labels": labels[..., None].repeat(1, 1, codebooks),
        }


def step(model, batch):
    transformers.set_seed(0)  # the same dropout, and the same masks from NumPy
    output = model(**copy.deepcopy(batch))
    output.loss.backward()
    return output


def build(name):
    """A model that stock transformers can train, and a batch for it."""
    errors = []
    for make in candidate_models(name, architectures()[name]):
        try:
            model = make()
        except Exception as error:
            errors.append(error)
            continue
        for batch in candidate_batches(model):
            try:
                trial = copy.deepcopy(model)
                loss = step(trial, batch).loss
                gradients = [p.grad for p in trial.parameters() if p.grad is not None]
                if all(tensor.isfinite().all() for tensor in (loss, *gradients)):
                    return model, batch
                errors.append(ArithmeticError("the stock step is not finite"))
            except Exception as error:
                errors.append(error)
    raise LookupError(" ".join(dict.fromkeys(repr(error)[:160] for error in errors)))


def difference(model, output, stock, expected):
    """Names the first thing that differs from stock."""
    if output.loss.dtype != expected.loss.dtype or not output.loss.allclose(expected.loss, 1e-5):
        return f"the loss is {output.loss}, not {expected.loss}"
    largest = max(p.grad.norm() for p in stock.parameters() if p.grad is not None)
    for (name, ours), theirs in zip(model.named_parameters(), stock.parameters(), strict=True):
        if (ours.grad is None) != (theirs.grad is None):
            return f"only one of the two has a gradient for {name}"
        if ours.grad is not None:
            # Some gradients are 0 but for rounding, such as that of the keys' bias.
            bound = 1e-4 * theirs.grad.norm() + 1e-6 * largest
            if not (ours.grad - theirs.grad).norm() <= bound:
                return f"the gradient of {name} differs"
    return None


def difference_in_metrics(output, expected, labels):
    """They must be those of the stock logits, at each label's own position or at the one before."""
    logits, predicted = expected.get("logits"), output.prediction >= 0
    if output.log_prob.shape != labels.shape or not predicted.any():
        return "the metrics describe no label"
    if logits is None or logits.shape[:-1] != labels.shape:
        return None
    for log_probs in (logits.log_softmax(-1), logits.log_softmax(-1).roll(1, 1)):
        stock = log_probs.gather(-1, labels.clamp(min=0)[..., None])[..., 0]
        if output.log_prob[predicted].allclose(stock[predicted], 1e-4, 1e-5):
            return None
    return "the metrics differ"


def compare(name):
    """Each function's verdict, with its reason."""
    try:
        original, batch = build(name)
    except LookupError as error:
        return {function: ("not built", str(error)) for function in FUNCTIONS}
    stock, verdicts = copy.deepcopy(original), {}
    expected = step(stock, batch)
    for function, fuse in FUNCTIONS.items():
        try:
            model = fuse(copy.deepcopy(original))
            with fusion_of() as fusion, warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                output = step(model, batch)
        except Exception as error:
            refused = isinstance(error, NotImplementedError) and f"cannot fuse {name}" in str(error)
            verdicts[function] = ("refused" if refused else "crashed", repr(error))
            continue
        logits, reason = output.get("logits"), difference(model, output, stock, expected)
        if function == "fuse_loss" and "logits" in expected and not logits.equal(expected.logits):
            reason = "the logits differ"
        told = [str(each.message) for each in caught if str(each.message).startswith(function)]
        causes = [message for message in told if "computes the logits" in message]
        if function == "fuse_lm_head":
            reason = reason or difference_in_metrics(output, expected, batch["labels"])
        if not reason and any("has no effect" in message for message in told):
            verdicts[function] = ("no effect", told[0])
        elif reason or told != causes:
            verdicts[function] = ("wrong", reason or " ".join(told))
        elif causes:
            verdicts[function] = ("fell back", causes[0])
        elif fusion != [function] or (function == "fuse_lm_head" and logits is not None):
            verdicts[function] = ("unfused", f"what ran was {fusion}")
        else:
            verdicts[function] = ("equal" if function == "fuse_loss" else "skipped", "")
    return verdicts


def _child(name, pipe):
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    pipe.send(compare(name))


def compare_in_a_process(name):
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=_child, args=(name, writer))
    process.start()
    writer.close()
    try:
        if reader.poll(MAX_SECONDS):
            return reader.recv()
        return {function: ("crashed", "it ran out of time") for function in FUNCTIONS}
    except EOFError:
        return {function: ("crashed", "its process died") for function in FUNCTIONS}
    finally:
        process.kill()
        process.join()


def main():
    parser = argparse.ArgumentParser(
        "python -m tests.support.architectures",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", help="model classes")
    parser.add_argument("--again", nargs="+", default=[], metavar="VERDICT")
    default = Path(f"build/architectures-{transformers.__version__}.json")
    parser.add_argument("--results", type=Path, default=default)
    options = parser.parse_args()
    if unknown := set(options.names) - set(architectures()):
        parser.error(f"not among the architectures: {', '.join(unknown)}")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)  # a forked process cannot use its parent's thread pool
    compare("LlamaForCausalLM")  # what this imports, no child has to

    options.results.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    for name in options.names or architectures():
        before = results.get(name, {}).values()
        if options.names or not before or any(v in options.again for v, _ in before):
            results[name] = compare_in_a_process(name)
            options.results.write_text(json.dumps(results, indent=1))
            said = dict.fromkeys(f"{v} {reason[:200]}" for v, reason in results[name].values())
            print(name, *said, sep=" | ", flush=True)

    print(f"transformers {transformers.__version__}, {len(results)} architectures")
    for function in FUNCTIONS:
        print(function, dict(collections.Counter(each[function][0] for each in results.values())))
    raise SystemExit(any(v in FAILURES for each in results.values() for v, _ in each.values()))


if __name__ == "__main__":
    main()
