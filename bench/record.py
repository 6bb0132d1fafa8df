"""Saves the logits that a Hugging Face model produces during generation, for the benchmarks' `--logits`."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def main():
    parser = argparse.ArgumentParser("python -m bench.record", description=__doc__)
    parser.add_argument("model", help="a model's name or directory")
    parser.add_argument("out", help="the file to write, such as gpt2.pt")
    parser.add_argument("--prompt", default="The harbor was quiet that morning, and")
    parser.add_argument("--rows", type=int, default=64)
    options = parser.parse_args()

    torch.manual_seed(0)
    prompt = AutoTokenizer.from_pretrained(options.model)(options.prompt, return_tensors="pt")
    output = AutoModelForCausalLM.from_pretrained(options.model).generate(
        **prompt,
        do_sample=True,
        min_new_tokens=options.rows,
        max_new_tokens=options.rows,
        return_dict_in_generate=True,
        output_logits=True,
    )
    logits = torch.cat(output.logits)
    torch.save(logits, options.out)
    print(f"Saved {list(logits.shape)} logits to {options.out}")


if __name__ == "__main__":
    main()
