"""Small models of each family, and a comparison of an optimized model with the unchanged one."""

import copy

import torch
import transformers

import opdock

SIZES = {
    "vocab_size": 203,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
DECODER = SIZES | {"num_key_value_heads": 1, "head_dim": 16, "pad_token_id": 0}
GPT2 = {"vocab_size": 203, "n_embd": 32, "n_layer": 2, "n_head": 2}
GPT2 |= {"bos_token_id": 1, "eos_token_id": 1, "attn_pdrop": 0.0}
FAMILIES = {
    "llama": DECODER | {"tie_word_embeddings": True},
    "mistral": DECODER | {"sliding_window": 8},
    "qwen2": DECODER,
    "qwen3": DECODER,
    "gemma": DECODER,
    "gemma2": DECODER | {"final_logit_softcapping": 2.0},
    "phi3": DECODER | {"bos_token_id": 1, "eos_token_id": 1},
    "gpt2": GPT2,
    "bert": SIZES | {"attention_probs_dropout_prob": 0.0},
}


def small(family="llama", **options):
    """Its weights are all random, since norms that start at 0 or 1 would hide mistakes."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **FAMILIES.get(family, DECODER) | options)
    kind = "MaskedLM" if family == "bert" else "CausalLM"
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(config)
    for each in model.parameters():
        each.data += 0.1 * torch.randn_like(each)
    return model.train()


def pair(model, **options):
    return opdock.optimize(copy.deepcopy(model), **options), model


def batch(padded=False):
    tokens = torch.arange(48).view(2, 24) * 37 % 200 + 2
    mask = torch.ones_like(tokens)
    if padded:
        mask[1, 17:] = 0
    labels = tokens.masked_fill(mask == 0, -100)
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def loss_of(model, **arguments):
    return model(**batch() | arguments).loss


def step(model, run=loss_of):
    """The loss, and each parameter's gradient."""
    model.zero_grad()
    torch.manual_seed(1)
    loss = run(model)
    loss.backward()
    return loss.detach(), [each.grad for each in model.parameters()]


def assert_same_step(ours, theirs, run=loss_of, tolerance=1e-5):
    (our_loss, our_grads), (their_loss, their_grads) = step(ours, run), step(theirs, run)
    torch.testing.assert_close(our_loss, their_loss, rtol=tolerance, atol=0)
    size = max(float(each.abs().max()) for each in their_grads if each is not None)
    torch.testing.assert_close(our_grads, their_grads, rtol=0, atol=tolerance * size)


def changed_parts(model):
    return {entry.part for entry in opdock.explain(model) if entry.changed}
