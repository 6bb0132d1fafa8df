"""Makes a small model write JSON that matches a schema, with llguidance's token masks as the `bitmask`."""

import argparse
import json
from typing import Any

import llguidance.hf
import llguidance.torch
from hub_model import CachedStep, encode_prompt, load_model
from llguidance import LLMatcher
from torch import Tensor

import fastsample as fs

# Every field is bounded, so the text ends within MAX_NEW_TOKENS for any model.
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "pattern": "^[A-Z][A-Za-z ]{1,23}$"},
        "age": {"type": "integer", "minimum": 1, "maximum": 99},
        "role": {"enum": ["captain", "cook", "navigator"]},
        "can_swim": {"type": "boolean"},
    },
    "required": ["name", "age", "role", "can_swim"],
    "additionalProperties": False,
}
MAX_NEW_TOKENS = 128


class Grammar:
    """Maps the tokens so far to the bitmask of allowed next tokens, for one call of `fs.generate`."""

    def __init__(self, schema: dict[str, Any], tokenizer: Any, prompt_length: int, row_count: int) -> None:
        vocabulary = llguidance.hf.from_tokenizer(tokenizer)
        json_options: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        grammar = LLMatcher.grammar_from_json_schema(schema, json_options)
        self.matchers = [LLMatcher(vocabulary, grammar) for _ in range(row_count)]
        self.bitmask = llguidance.torch.allocate_token_bitmask(row_count, vocabulary.vocab_size)
        self.consumed_length = prompt_length

    def __call__(self, tokens: Tensor) -> Tensor:
        new_tokens, self.consumed_length = tokens[:, self.consumed_length :].tolist(), tokens.shape[1]
        for row, matcher in enumerate(self.matchers):
            if not matcher.is_stopped():  # a stopped matcher allows only EOS
                matcher.consume_tokens(new_tokens[row])
            llguidance.torch.fill_next_token_bitmask(matcher, self.bitmask, row)
            if matcher.is_error():
                raise ValueError(matcher.get_error())
        return self.bitmask


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Invent a member of a ship's crew. Answer in JSON.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--count", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)

    model, tokenizer = load_model(args.model)
    prompt = encode_prompt(tokenizer, args.prompt)
    tokens = fs.generate(
        CachedStep(model),
        prompt,
        max_new_tokens=MAX_NEW_TOKENS,
        eos_token_id=tokenizer.eos_token_id,
        num_return_sequences=args.count,
        bitmask=Grammar(SCHEMA, tokenizer, prompt.shape[1], args.count),
        top_p=0.9,
        seed=args.seed,
    )
    for text in tokenizer.batch_decode(tokens[:, prompt.shape[1] :], skip_special_tokens=True):
        print(json.dumps(json.loads(text)))


if __name__ == "__main__":
    main()
