"""transformers models for the tests: tiny random ones, and pretrained ones where the hub is reachable."""

import functools

import pytest
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def make_tiny_model(architecture, **config):
    model_class = getattr(pytest.importorskip("transformers"), architecture)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return model_class(model_class.config_class(**config)).to(DEVICE).eval()


def make_tiny_gpt2(vocab_size=70, initializer_range=0.4):
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 256, "initializer_range": initializer_range}
    return make_tiny_model(
        "GPT2LMHeadModel", vocab_size=vocab_size, bos_token_id=0, eos_token_id=0, tie_word_embeddings=False, **sizes
    )


def make_tiny_t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    return make_tiny_model(
        "T5ForConditionalGeneration", vocab_size=70, decoder_start_token_id=1, eos_token_id=0, **sizes
    )


def make_byte_tokenizer():
    """A tokenizer with one token per byte. EOS has id 0."""
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    alphabet = ["<eos>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    vocabulary = {token: token_id for token_id, token in enumerate(alphabet)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>")


def load_pretrained(name, class_name="AutoModelForCausalLM"):
    """Return the model and its tokenizer, from the hub or the local cache. Skip the test if neither has them."""
    result = _try_load_pretrained(name, class_name)
    if isinstance(result, OSError):
        pytest.skip(f"needs {name} from the hub: {result}")
    return result


@functools.cache
def _try_load_pretrained(name, class_name):
    transformers = pytest.importorskip("transformers")
    try:
        model = getattr(transformers, class_name).from_pretrained(name, dtype=torch.float32)
        return model.to(DEVICE).eval(), transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:  # returned, so that it is cached and later tests do not wait for the timeout again
        return error
